import pytest

from tests.support.agents import write_agent_model
from tests.support.servers import server_thread


@pytest.fixture(scope="module")
def agent_server(tmp_path_factory):
    """A coding agent's first prompt is some 50,000 of this model's tokens."""
    model = write_agent_model(tmp_path_factory.mktemp("model"), context=2**17)
    with server_thread(model, http={"api_keys": ["key"]}) as running:
        yield running
