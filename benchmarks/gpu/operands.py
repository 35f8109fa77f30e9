"""Random operands for the CUDA kernels. Each method returns a kernel's call, and then PyTorch's."""

import torch
import triton
from torch.nn import functional

from samebit.backends.base import KVShape
from samebit.backends.cuda import sampling
from samebit.backends.cuda.interpreter import interpreted_device
from samebit.backends.cuda.kernels import attention, kv_cache, linear, rowwise
from samebit.backends.cuda.tensors import CudaKVLayer
from samebit.sampling import SamplerInput
from samebit.step import LogitsRequest

HEAD_DIM, GROUP, BLOCK = 128, 4, 16


class Operands:
    """PyTorch gets bfloat16, as in other engines. Our activations are float32."""

    def __init__(self, device: str) -> None:
        self.is_real = device == "cuda"
        self.device = torch.device(device) if self.is_real else interpreted_device()
        torch.manual_seed(0)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, device=self.device)

    def counting(self, count: int) -> torch.Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def product(self, rows: int, outputs: int, inputs: int, weights: str = "bfloat16"):
        x, weight = self.random(rows, inputs), self.random(outputs, inputs).bfloat16()
        stored, scales, half = weight.view(torch.int16), None, x.bfloat16()
        if weights == "fp8":
            stored, scales = (
                weight.to(torch.float8_e4m3fn).view(torch.uint8),
                self.random(outputs, 1),
            )
        return (
            lambda: linear.total(linear.multiply(linear.operand(x), stored, scales, None)),
            lambda: torch.matmul(half, weight.T),
        )

    def attention(self, streams: int, rows: int, context: int, heads: int):
        """`rows` is 1 or `context`. SDPA's cache is contiguous, and ours is paged."""
        cache, blocks = self._cache(streams * context, heads), context // BLOCK
        table = [[n * rows, rows, context - rows, n * blocks] for n in range(streams)]
        chunks = attention.Chunks(
            torch.tensor(table, dtype=torch.int32, device=self.device),
            self.counting(streams * blocks),
            BLOCK,
            rows,
            triton.cdiv(context, attention.SPAN.value),
        )
        queries = self.random(streams * rows, GROUP * heads * HEAD_DIM)
        theirs = [
            own.reshape(streams, length, -1, HEAD_DIM).transpose(1, 2).bfloat16().contiguous()
            for own, length in zip(
                (queries, *cache.numbers.unbind(1)), (rows, context, context), strict=True
            )
        ]
        return (
            lambda: attention.attend(queries, cache, kv_cache.RotatedBias(), chunks, None),
            lambda: functional.scaled_dot_product_attention(
                *theirs, is_causal=rows > 1, enable_gqa=True
            ),
        )

    def cache_write(self, rows: int, heads: int):
        cache, keys, slots = (
            self._cache(rows, heads),
            self.random(rows, heads * HEAD_DIM),
            self.counting(rows),
        )
        places, flags = (slots, slots, slots.new_tensor([rows])), torch.zeros_like(slots)
        both, index = cache.numbers.clone(), slots.long()
        return (
            lambda: kv_cache.write(keys, keys, cache, kv_cache.RotatedBias(), places, flags),
            lambda: cache.numbers.index_copy_(0, index, both),
        )

    def embed(self, rows: int, width: int):
        table, ids = self.random(rows, width).bfloat16(), self.counting(rows)
        given = torch.zeros_like(ids), table.float()
        return (
            lambda: rowwise.embed(table.view(torch.int16), ids, *given),
            lambda: functional.embedding(ids, table),
        )

    def rms_norm(self, rows: int, width: int):
        x, gain = self.random(rows, width), self.random(width)
        half, half_gain = x.bfloat16(), gain.bfloat16()
        return (
            lambda: rowwise.rms_norm(x, gain, 1e-5),
            lambda: functional.rms_norm(half, [width], half_gain, 1e-5),
        )

    def add(self, rows: int, width: int):
        a, b = (both := self.random(2, rows, width))
        half = both.bfloat16()
        return lambda: rowwise.add(a, b), lambda: half[0] + half[1]

    def swiglu(self, rows: int, width: int):
        gate, up = (both := self.random(2, rows, width))
        half = both.bfloat16()
        return lambda: rowwise.swiglu(gate, up), lambda: functional.silu(half[0]) * half[1]

    def rope(self, rows: int, heads: int):
        """PyTorch has no such op, so it copies as many values."""
        x, turns = self.random(rows, heads * HEAD_DIM), self.counting(HEAD_DIM // 2).long() << 50
        positions = self.counting(rows)
        return lambda: rowwise.rope(x, rowwise.rotations(positions, turns, 1.0)), x.bfloat16().clone

    def sampler(self, rows: int, vocabulary: int, **settings: float):
        """PyTorch takes the largest logit, or for `top_p` sorts them, as the main cost."""
        logits, requests = (
            self.random(rows, vocabulary),
            [LogitsRequest(0, SamplerInput(**settings), None)],
        )
        theirs = logits.sort if "top_p" in settings else logits.argmax
        return lambda: sampling.sample(logits, requests * rows), lambda: theirs(dim=1)

    def _cache(self, slots: int, heads: int) -> kv_cache.Cache:
        cache = CudaKVLayer(self.device, KVShape(heads, HEAD_DIM), "float16", slots).cache
        cache.numbers.normal_()
        cache.scales.fill_(1)
        return cache
