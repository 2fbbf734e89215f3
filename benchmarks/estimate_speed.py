"""The time of an estimate of Llama-2-7B at every size, beside two plain steps on torch's fake tensors.

Each first runs on another model, so that neither pays for an import. Both meet this one for the first time.
"""

import time
from functools import partial

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoModelForCausalLM, LlamaConfig

import hpo_batch as hb
from benchmarks.workloads import ADAMW, predict_tokens, tokens

LENGTH, VOCABULARY = 512, 32000


def llama(layers, width):
    heads = width // 128
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_hidden_layers": layers}
    config = LlamaConfig(**sizes, num_attention_heads=heads, vocab_size=VOCABULARY, use_cache=False)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def estimate(build):
    work = hb.Workload(build, tokens(LENGTH, VOCABULARY), loss=predict_tokens, optimizer=ADAMW)
    return hb.estimate(work, "H100")


def plain_steps(build):
    with FakeTensorMode():
        model = build()
        optimizer = ADAMW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            predict_tokens(model, tokens(LENGTH, VOCABULARY)(2)).backward()
            optimizer.step()


def timed(run):
    for _ in range(2):  # the fork server imports at a second probe what the first has needed
        run(partial(llama, 1, 256))
    started = time.perf_counter()
    return run(partial(llama, 32, 4096)), time.perf_counter() - started


def main():
    (guess, ours), (_, plain) = timed(estimate), timed(plain_steps)
    print(str(guess).splitlines()[0])
    print(
        f"estimate {ours:.1f} s, two plain steps {plain:.1f} s: {plain / ours:.2f} times as fast (target 1)"
    )


if __name__ == "__main__":
    main()
