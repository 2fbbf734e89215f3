"""trl's trainers override `training_step`, and DPO's batch has two rows for each sample."""

import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from hpo_batch.integrations.transformers import check
from tests.integrations.comparisons import assert_same_training
from tests.integrations.transformers_models import QUIET, Recorder
from tests.oracle import peak_of

pytest.importorskip("trl", "1.20", reason="the trl that goes with Accelerate 1.4 cannot train on a CPU")
MIB = 2**20
BUDGET = 8 * MIB
WORDS = ["<pad>", "<end>", *map(str, range(254))]
pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes))


def texts(*columns):
    draw = random.Random(0)
    text = lambda: " ".join(draw.choices(WORDS[2:], k=draw.randint(2, 8))) + " "  # noqa: E731
    return Dataset.from_dict({name: [text() for _ in range(40)] for name in columns})


def settings(folder, **changes):
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "output_dir": str(folder)}
    return QUIET | plain | {"per_device_train_batch_size": 17, "num_train_epochs": 1} | changes


def sft(folder, **changes):
    arguments = SFTConfig(**settings(folder, **changes))
    return SFTTrainer(llama(), arguments, train_dataset=texts("text"), processing_class=tokenizer())


def dpo(folder, lora=None, **changes):
    data, arguments = texts("prompt", "chosen", "rejected"), DPOConfig(**settings(folder, **changes))
    reference = None if lora else llama(seed=1)
    return DPOTrainer(
        llama(), reference, arguments, train_dataset=data, processing_class=tokenizer(), peft_config=lora
    )


def weight_bytes(trainer):
    models = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model]
    return sum(weight.nbytes for model in models for weight in model.parameters())


@pytest.mark.parametrize(("make", "budget"), [(sft, 10 * MIB), (dpo, 36 * MIB)])
def test_split_training_makes_the_same_updates_within_the_budget(prober, tmp_path, make, budget):
    ours, theirs, split, whole = make(tmp_path), make(tmp_path), Recorder(), Recorder()
    plan = check(None, ours, too_big="split", prober=prober(budget, margin=0.05, isolation="inline"))
    ours.add_callback(split)
    theirs.add_callback(whole)
    theirs.train()

    assert (plan.batch_size, plan.accumulation_steps > 1) == (17, True)
    assert peak_of(ours.train) + weight_bytes(ours) <= budget
    assert_same_training(split, whole)


def test_lora_under_mixed_precision_and_checkpointing_is_measured_in_a_worker(prober, tmp_path):
    defaults = {
        "bf16": True,
        "gradient_checkpointing": True,
        "per_device_train_batch_size": 4,
        "max_steps": 3,
    }
    ours = dpo(tmp_path, LoraConfig(target_modules=["q_proj"]), **defaults)
    measured = check(None, ours, prober=prober()).limit.peak_bytes
    assert 0.8 * measured <= peak_of(ours.train) + weight_bytes(ours) <= measured


def test_a_shrink_keeps_the_groups_of_an_online_trainer_whole(prober, tmp_path):
    groups = {"num_generations": 3, "gradient_accumulation_steps": 2, "max_completion_length": 2}
    arguments = GRPOConfig(**settings(tmp_path, per_device_train_batch_size=24, max_steps=2, **groups))
    reward = lambda completions, **_: [float(len(text)) for text in completions]  # noqa: E731
    ours = GRPOTrainer(llama(), reward, arguments, texts("prompt"), processing_class=tokenizer())
    plan = check(None, ours, too_big="shrink", prober=prober(BUDGET, margin=0.05, isolation="inline"))

    assert plan.batch_size in range(6, 48, 6)
    assert 2 * ours.args.per_device_train_batch_size == ours.args.generation_batch_size == plan.batch_size
    assert peak_of(ours.train) + weight_bytes(ours) <= BUDGET
