"""The CUDA back end refuses to start with wrong kernels or unsupported settings."""

import re
import sys
from unittest import mock

import numpy as np
import pytest

from samebit import LLM, ConfigError, SamebitError
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.families import LATER_FAMILIES
from tests.support.ggufs import write_mixed_gguf
from tests.support.pooling import KINDS
from tests.support.vision import image_chats

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("device")]


@pytest.mark.parametrize(("head_dim", "eager"), [(128, False), (128, True), (64, False)])
def test_the_kernels_pass_their_check_at_real_head_sizes(device, head_dim, eager):
    from samebit.backends.cuda.selection import open_cuda_backend

    if device.is_interpreted and (eager or head_dim == 64):
        pytest.skip("One size is enough for the interpreter.")
    assert open_cuda_backend(head_dim, eager=eager).arithmetic.startswith("tf32-v0-")


def test_the_compilers_variables_change_the_fingerprint(monkeypatch):
    from samebit.backends.cuda.selection import open_cuda_backend

    names = [open_cuda_backend(20).arithmetic]
    for name, value in (("DISABLE_MMA_V3", "1"), ("PTXAS_OPTIONS", "-O1"), ("PTXAS_OPTIONS", "-g")):
        monkeypatch.setenv(name, value)
        names.append(open_cuda_backend(20).arithmetic)
    assert len({*names}) == 4


def test_every_wrong_kernel_is_named_and_stops_the_start(tiny, monkeypatch):
    from samebit.backends.cuda import sampling, selection
    from samebit.backends.cuda.kernels import attention, linear, rowwise

    def plant(module, name, fault):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: fault(real, *given))

    def without_an_input_or_uneven(multiply, x, weight, scales, group):
        if scales is not None:
            x = x.clone()
            x[:, 1000] = 0
        parts = multiply(x, weight, scales, group)
        if str(weight.dtype) == "torch.float16":
            parts[:, 13::32] *= 1 + 2**-22  # one place in a tile
        return parts

    def one_bit_more_in_a_batch(norm, x, *rest):
        out = norm(x, *rest)
        return out.nextafter(2 * out) if len(x) > 1 else out

    def a_key_too_few(attend, *given):
        return attend(*given[:-1], given[-1] - (given[2].values is not None))

    def another_seed(settings, *given):
        integers, *rest = settings(*given)
        integers[:, 1] += 1
        return integers, *rest

    plant(linear, "multiply", without_an_input_or_uneven)
    plant(rowwise, "rms_norm", one_bit_more_in_a_batch)
    plant(rowwise, "swiglu", lambda swiglu, *given: swiglu(*given) * 1.0001)
    plant(rowwise, "add", lambda *_: 1 / 0)
    plant(attention, "attend", a_key_too_few)
    plant(sampling, "_settings", another_seed)
    monkeypatch.setattr(selection, "_self_check", selection._self_check.__wrapped__)
    with pytest.raises(ConfigError, match="kernels fail their check") as raised:
        LLM(tiny)
    found = str(raised.value).split(": ", 1)[1]
    assert re.sub(r"is \S+ from the CPU's", "is off", found).split("; ") == [
        "linear, float16 gives other bits alone than in a batch, or a NaN",
        "linear, FP8 is off",
        "add raised ZeroDivisionError: division by zero",
        "rms_norm gives other bits alone than in a batch, or a NaN",
        "swiglu is off",
        "attention, FP8 with a key bias is off",
        "draw is off.",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "int8"}, "lacks --quantization int8"),
        ({"data_parallel_size": 2}, "lacks what runs on Ray: --data-parallel-size"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}, "runs on Ray"),
        ({"gpu_memory_utilization": 1e-9}, "leaves no room"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **settings)


def test_unsupported_shapes_are_refused_by_name(tmp_path):
    from samebit.backends.cuda.selection import open_cuda_backend

    with pytest.raises(ConfigError, match="lacks a head_dim of over 128"):
        LLM(write_checkpoint(tmp_path, tiny_config(head_dim=160)))
    with pytest.raises(ConfigError, match="lacks FP8 blocks of 8 columns"):
        open_cuda_backend(20).matrix("fp8", 64, 64, 8)
    wide = write_checkpoint(tmp_path / "wide", tiny_config(intermediate_size=2**14))
    with pytest.raises(ConfigError, match="--max-num-batched-tokens of over 131071"):
        LLM(wide, max_num_batched_tokens=2**17)


def test_the_kv_cache_leaves_room_for_the_largest_step():
    import torch

    from samebit.backends.cuda.backend import CudaBackend

    gpu = mock.patch.multiple(
        "torch.cuda", get_device_name=lambda _: "A100", mem_get_info=lambda _: (70 << 30, 80 << 30)
    )
    with gpu:
        backend = CudaBackend(torch.device("cuda"), eager=True, step_values=2**28)
        assert backend.memory(1) == (80 << 30, 60 << 30)


@pytest.mark.parametrize(
    ("cuda", "count", "capability", "message"),
    [
        (None, 0, None, "needs a PyTorch for CUDA"),
        ("13.0", 0, None, "a GPU for each rank, and 0 are visible"),
        ("13.0", 1, (7, 5), "compute capability 8.0, which the T4 lacks"),
    ],
)
def test_a_machine_that_cannot_run_it_is_told_why(
    tiny, monkeypatch, cuda, count, capability, message
):
    import samebit.backends.cuda.selection  # noqa: F401  # Triton reads its mode as kernels load

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("torch.version.cuda", cuda)
    gpus = mock.patch.multiple(
        "torch.cuda",
        device_count=lambda: count,
        get_device_capability=lambda _: capability,
        get_device_name=lambda _: "T4",
    )
    with gpus, pytest.raises(ConfigError, match=message):
        LLM(tiny)


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_a_family_whose_ops_it_lacks_is_refused_by_name(tiny_models, family):
    with pytest.raises(ConfigError, match="--device cuda lacks the op"):
        LLM(tiny_models[family])


def test_later_formats_and_tasks_are_refused_by_name(pooling_models, vision_models, tmp_path):
    for kind, (_, settings) in KINDS.items():
        with pytest.raises(ConfigError, match="--device cuda lacks embedding models"):
            LLM(pooling_models[kind], **settings)
    for folder in vision_models.values():  # some have a text model that it can run
        with pytest.raises(SamebitError, match="--device cuda lacks"), LLM(folder) as llm:
            llm.chat(image_chats())
    with pytest.raises(ConfigError, match=r"--device cuda lacks \d-bit integer weights"):
        LLM(write_mixed_gguf(tmp_path / "model.gguf"))


def test_without_the_extra_it_says_what_to_install_and_auto_needs_none(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match=r"needs triton.*samebit\[cuda\]"):
        LLM(tiny)
    with LLM(tiny, device="auto") as llm:
        assert llm.system_fingerprint.startswith("samebit-f32-v1-")


def test_swap_that_cannot_be_pinned_fails_as_a_full_disk_does():
    from samebit.backends.cuda.selection import open_cuda_backend

    pages = open_cuda_backend(20).page_store(2**25)
    pages.buffer(1)[:] = 7
    with mock.patch("torch.empty", side_effect=RuntimeError), pytest.raises(OSError, match="pinn"):
        pages.buffer(2)
    assert np.all(pages.read(1) == 7)
