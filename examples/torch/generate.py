"""Generates text with a model whose weights are shared among the ranks, over Gloo and over ccl.

pip install transformers
torchrun --nproc-per-node 2 examples/torch/generate.py "Why is the sky blue?"
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


class TensorParallel:
    """Leaves each rank a part of every matrix of a Llama model, as Megatron-LM does."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.group = None
        config = model.config
        heads = config.num_attention_heads
        if config.model_type != "llama" or dist.get_world_size() > heads:
            raise SystemExit("this needs a Llama model, with an attention head for each rank")
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            own = self.own_part(torch.arange(heads * attention.head_dim).view(heads, -1))
            # Each head gets its own keys and values, so that any number of ranks will do.
            shared = torch.arange(attention.k_proj.out_features).view(-1, attention.head_dim)
            own_shared = self.own_part(shared.repeat_interleave(attention.num_key_value_groups, 0))
            attention.num_key_value_groups = 1
            self.keep_outputs(attention.q_proj, own)
            self.keep_outputs(attention.k_proj, own_shared)
            self.keep_outputs(attention.v_proj, own_shared)
            self.keep_inputs(attention.o_proj, own)
            own = self.own_part(torch.arange(config.intermediate_size))
            self.keep_outputs(mlp.gate_proj, own)
            self.keep_outputs(mlp.up_proj, own)
            self.keep_inputs(mlp.down_proj, own)
        features = self.own_part(torch.arange(config.hidden_size))
        self.keep_inputs(model.lm_head, features)
        model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0][..., features])

    @staticmethod
    def own_part(indices: torch.Tensor) -> torch.Tensor:
        return indices.tensor_split(dist.get_world_size())[dist.get_rank()].flatten()

    @staticmethod
    def keep_outputs(linear: torch.nn.Linear, kept: torch.Tensor) -> None:
        linear.weight = torch.nn.Parameter(linear.weight[kept])

    def keep_inputs(self, linear: torch.nn.Linear, kept: torch.Tensor) -> None:
        """The layer then computes a part of each sum, and an all-reduce adds the parts."""
        linear.weight = torch.nn.Parameter(linear.weight[:, kept])
        linear.register_forward_hook(lambda _, __, part: dist.all_reduce(part, group=self.group))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if "RANK" not in os.environ or min(options.tokens, options.rounds) < 1:
        parser.error("start this with torchrun, for at least one token and one round")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    length = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}

    dist.init_process_group("ccl")
    groups = {"gloo": dist.new_group(backend="gloo"), "ccl": dist.group.WORLD}
    parallel = TensorParallel(model)
    tokens: dict[str, list[int]] = {}
    rates: dict[str, list[float]] = {name: [] for name in groups}
    with torch.inference_mode():
        for _ in range(options.rounds):
            for name, parallel.group in groups.items():
                dist.barrier()
                start = time.perf_counter()
                output = model.generate(**prompt, **length, do_sample=False)
                rates[name].append(options.tokens / (time.perf_counter() - start))
                tokens[name] = output[0, -options.tokens :].tolist()
    if dist.get_rank() == 0:
        for name in groups:
            print(f"{name}: {statistics.median(rates[name]):.1f} tokens a second")
            print(tokenizer.decode(tokens[name], skip_special_tokens=True), end="\n\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
