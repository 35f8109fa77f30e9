"""Retrieval with LlamaIndex, LangChain and Cohere's SDK, set up as the docs say."""

import pytest

from tests.support.answers import SMOL
from tests.support.pooling import MARCO, MINILM
from tests.support.servers import server_process

pytestmark = [pytest.mark.clients, pytest.mark.isolated]

DOCUMENTS = [
    "Bread rises because yeast gives off gas.",
    "The moon's gravity pulls on the oceans, which causes tides.",
    "The violin has four strings.",
]
QUESTION = "Why does the sea go up and down?"


@pytest.fixture(scope="module")
def url():
    with server_process(SMOL, "--extra-model", MINILM, MARCO, "--api-key", "key") as server:
        yield server.url


def test_llama_index_retrieves_and_answers(url):
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike

    access = {"api_base": f"{url}/v1", "api_key": "key"}
    index = VectorStoreIndex.from_documents(
        [Document(text=text) for text in DOCUMENTS],
        embed_model=OpenAILikeEmbedding(model_name=MINILM, **access),
    )
    llm = OpenAILike(model=SMOL, is_chat_model=True, temperature=0, max_tokens=40, **access)
    answer = index.as_query_engine(llm=llm, similarity_top_k=1).query(QUESTION)
    assert [node.text for node in answer.source_nodes] == DOCUMENTS[1:2]
    assert "moon" in answer.response.lower()


def test_langchain_retrieves(url):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model=MINILM, base_url=f"{url}/v1", api_key="key", check_embedding_ctx_length=False
    )
    (found,) = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).similarity_search(QUESTION, 1)
    assert found.page_content == DOCUMENTS[1]


@pytest.mark.parametrize("client", ["Client", "ClientV2"])
def test_coheres_sdk_reranks(url, client):
    import cohere

    rerank = getattr(cohere, client)("key", base_url=url).rerank
    reply = rerank(model=MARCO, query="What causes tides?", documents=DOCUMENTS, top_n=2)
    assert len(reply.results) == 2 and reply.results[0].index == 1
