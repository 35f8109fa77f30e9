"""What the narrow formats are worth: each against the default, taking steps in turn with it.

Usage: python -m benchmarks.formats
"""

from statistics import median

from benchmarks.streams import LARGE, SMALL, Stepped, greedy, random_ids

OUTPUT_TOKENS = 48


def compare(model: str, context: int, rounds: int, **settings: str) -> None:
    plain, other = Stepped(model), Stepped(model, **settings)
    prefill, decode = [], []
    for _ in range(rounds):
        prompt = random_ids(context)
        for engine in (plain, other):
            engine.tokens.clear()
            engine.add(prompt, greedy(OUTPUT_TOKENS))
        while plain.busy:
            steps = decode if plain.tokens else prefill
            order = (plain, other) if len(steps) % 2 else (other, plain)
            steps.append({engine: engine.step() for engine in order})
    speeds = (median(step[plain] / step[other] for step in steps) for steps in (prefill, decode))
    print(f"{model}, {settings}, {context} tokens in:", end=" ")
    print("prefill {:.2f}x, decode {:.2f}x".format(*speeds), flush=True)


if __name__ == "__main__":
    compare(SMALL, 4096, 3, kv_cache_dtype="fp8")
    compare(LARGE, 64, 3, quantization="fp8")
    compare(LARGE, 64, 3, quantization="int8")
