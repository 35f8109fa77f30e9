import pytest

from samebit import ModelError
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.loading.digests import whole_digest
from samebit.loading.hub import ModelSource
from samebit.loading.model_config import read_settings
from samebit.loading.model_loader import open_model
from samebit.loading.sharding import ShardPlan
from samebit.models.base import AttentionSpec, Heads
from tests.support.checkpoints import tiny_config, tiny_tensors, write_checkpoint

WIDE = tiny_config(vocab_size=2**16, num_hidden_layers=1)  # its table has five slabs


def read(folder, *place):
    settings = read_settings(folder, {})
    shard_plan = ShardPlan(settings.config, *place) if place else None
    _, weights, _ = open_model(
        ModelSource(str(folder)), settings, open_cpu_backend(), shard_plan=shard_plan
    )
    return weights.read(1)


@pytest.mark.parametrize("ranks", range(1, 7))
def test_each_query_head_is_on_one_rank_with_its_kv_head(tiny, ranks):
    shard_plan = ShardPlan(read_settings(tiny, {}).config, 0, ranks)
    queries, keys = (
        shard_plan.split(0, Heads(kind, AttentionSpec(6, 2, 20))).parts for kind in ("query", "kv")
    )
    assert [channel for part in queries for channel in part] == list(range(120))
    for own, kv in zip(queries, keys, strict=True):
        assert {channel // 60 for channel in own} == {channel // 20 for channel in kv} != set()


def test_ranks_read_their_own_slabs_and_arrive_at_the_same_digest(tmp_path):
    folder = write_checkpoint(tmp_path, WIDE)
    per_rank = [read(folder, rank, 2) for rank in range(2)]
    assert [len(digests["model.embed_tokens.weight"]) for digests in (*per_rank, read(folder))] == [
        3,
        3,
        5,
    ]
    assert whole_digest(*per_rank) == whole_digest(read(folder))


def test_ranks_with_different_checkpoints_are_refused(tiny, tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors["model.norm.weight"][0] = 3
    with pytest.raises(ModelError, match=r"model\.norm\.weight is not the same"):
        whole_digest(read(tiny, 0, 2), read(write_checkpoint(tmp_path, None, tensors), 1, 2))
