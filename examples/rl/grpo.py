"""Trains SmolLM2-135M with GRPO on a CPU, to answer a sum with its result and nothing else.

TRL trains, and samebit samples. Each step prints a line of JSON. The engine's flags, such as
--threads, --max-num-seqs and --no-speculation, change none of them. Needs `pip install trl`.
"""

import argparse
import hashlib
import json
import random
import re
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from samebit import LLM, EngineArgs, SamplingParams
from samebit.rl import on_policy_logprobs

GROUP, PROMPTS, MAX_TOKENS = 8, 4, 16
TRAINER_THREADS = 2  # PyTorch's own sums depend on this
# Without an example, the model never tries a bare number, and so cannot learn to give one.
OPENING = [
    {"role": "system", "content": "Answer with a number."},
    {"role": "user", "content": "20 + 3 ="},
    {"role": "assistant", "content": "23"},
]


def problems(count):
    generator = random.Random(0)
    pairs = [(generator.randrange(1, 10), generator.randrange(1, 10)) for _ in range(count)]
    return Dataset.from_list(
        [
            {"prompt": [*OPENING, {"role": "user", "content": f"{a} + {b} ="}], "total": a + b}
            for a, b in pairs
        ]
    )


def brief_and_right(completions, total, **_):
    """The share of a reply that is the result, if its last number is right."""
    texts = (chat[0]["content"].strip() for chat in completions)
    return [
        len(str(right)) / len(text) if re.findall(r"\d+", text)[-1:] == [str(right)] else 0.0
        for text, right in zip(texts, total, strict=True)
    ]


class OnPolicyTrainer(GRPOTrainer):
    """Its importance ratio is that of the trainer's logprobs to the sampler's, and is exactly 1."""

    def __init__(self, llm, **settings):
        super().__init__(rollout_func=lambda prompts, _: self.roll_out(prompts), **settings)
        self.llm, self.rollouts = llm, hashlib.sha256()
        self.remove_callback(PrinterCallback)

    def roll_out(self, prompts):
        """TRL gives each prompt GROUP times. Under the engine's seed, the repeats differ."""
        self.llm.load_weights(self.model.state_dict())
        params = SamplingParams(max_tokens=MAX_TOKENS, logprobs=0)
        outputs = self.llm.chat(prompts, params, use_tqdm=False)
        choices = [output.outputs[0] for output in outputs]
        rollout = {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [choice.token_ids for choice in choices],
            "logprobs": [
                [entry[i].logprob for i, entry in zip(own.token_ids, own.logprobs, strict=True)]
                for own in choices
            ],
        }
        self.rollouts.update(json.dumps(rollout).encode())
        return rollout

    def _compute_loss(self, model, inputs):
        self.sampled, self.is_token = (
            inputs["sampling_per_token_logps"],
            inputs["completion_mask"] > 0,
        )
        return super()._compute_loss(model, inputs | {"old_per_token_logps": self.sampled})

    def _get_per_token_logps_and_entropies(self, *values, **named):
        own, *rest = super()._get_per_token_logps_and_entropies(*values, **named)
        exact = on_policy_logprobs(own, self.sampled)
        self.gaps = [(x - self.sampled)[self.is_token].abs().max().item() for x in (own, exact)]
        return exact, *rest

    def log(self, logs, *rest):
        if rewards := self._metrics["train"].get("reward"):
            line = {"step": self.state.global_step, "reward": round(rewards[-1], 4)}
            line |= {"gap": self.gaps[0], "gap_with_helper": self.gaps[1]}
            print(json.dumps(line | {"rollouts": self.rollouts.hexdigest()[:16]}), flush=True)
        super().log(logs, *rest)


def main():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--steps", type=int, default=40)
    parser.set_defaults(seed=0, disable_log_stats=True, disable_log_requests=True)
    flags = parser.parse_args()
    torch.set_num_threads(TRAINER_THREADS)
    with (
        LLM.from_engine_args(args := EngineArgs.from_cli_args(flags)) as llm,
        TemporaryDirectory() as scratch,
    ):
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=flags.steps,
            num_generations=GROUP,
            per_device_train_batch_size=GROUP * PROMPTS,
            max_completion_length=MAX_TOKENS,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = problems(PROMPTS * flags.steps)
        trainer = OnPolicyTrainer(
            llm, model=args.model, reward_funcs=brief_and_right, args=config, train_dataset=data
        )
        trainer.train()
        print(json.dumps({"final_weights": llm.load_weights(trainer.model.state_dict())}))


if __name__ == "__main__":
    main()
