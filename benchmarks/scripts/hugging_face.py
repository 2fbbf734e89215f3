"""Scripts around transformers, peft and trl, on models of one layer."""

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
    get_scheduler,
)
from trl import SFTConfig, SFTTrainer

import hpo_batch as hb
from benchmarks.scripts import ASKED, EPOCHS, VOCABULARY, scale, script, texts
from hpo_batch.integrations.transformers import check


def llama(device):
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY * scale(device), pad_token_id=0, **shape))


def rows(count):
    return [{"input_ids": text} for text in texts(count)]


def pad(rows):
    tokens = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": labels}


def arguments(device, **others):
    return {
        "output_dir": "output",
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": ASKED,
        "use_cpu": device.type == "cpu",
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        **others,
    }


@script(rows)
def hugging_face_loop(training, validation, device):
    """The loop of the Hugging Face course, which holds `outputs` and so the logits."""
    model = llama(device).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    data = DataLoader(training, collate_fn=pad)
    work = hb.Workload(model, data, loss=lambda model, batch: model(**batch).loss, optimizer=optimizer)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    loader = DataLoader(training, plan.batch_size, shuffle=True, collate_fn=pad)
    scheduler = get_scheduler("linear", optimizer, 0, EPOCHS * len(loader))
    model.train()
    for _ in range(EPOCHS):
        for batch in loader:
            batch = {name: value.to(device) for name, value in batch.items()}
            outputs = model(**batch)
            loss = outputs.loss
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


@script(rows)
def peft_lora(training, validation, device):
    model = get_peft_model(llama(device), LoraConfig(task_type="CAUSAL_LM", r=2))
    settings = TrainingArguments(**arguments(device, eval_strategy="epoch"))
    trainer = Trainer(model, settings, pad, training, validation)
    yield check(None, trainer, too_big="shrink")
    trainer.train()


def sft_trainer(training, device):
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "</s>": 2}, unk_token="<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    settings, data = SFTConfig(**arguments(device)), Dataset.from_list(training)
    return SFTTrainer(llama(device), settings, train_dataset=data, processing_class=tokenizer)


@script(rows)
def trl_sft_split(training, validation, device):
    """Its loss leaves out the padding, so shuffled batches are far lighter than the worst."""
    trainer = sft_trainer(training, device)
    yield check(None, trainer, too_big="split")
    trainer.train()


@script(lambda count: [{"input_ids": (text * 4)[:32]} for text in texts(count)])
def trl_sft_packed(training, validation, device):
    """The texts are of one length, so every batch is the worst."""
    trainer = sft_trainer(training, device)
    yield check(None, trainer, too_big="shrink")
    trainer.train()


@script(rows)
def t5_seq2seq(training, validation, device):
    """Validation generates with two beams, and gathers what it generated for a metric."""
    shape = {"d_model": 8, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 1}
    config = T5Config(vocab_size=VOCABULARY * scale(device), decoder_start_token_id=0, **shape)
    generating = {"predict_with_generate": True, "generation_max_length": 4, "generation_num_beams": 2}
    settings = Seq2SeqTrainingArguments(
        **arguments(device, eval_strategy="epoch", per_device_eval_batch_size=ASKED, **generating)
    )
    trainer = Seq2SeqTrainer(
        T5ForConditionalGeneration(config),
        settings,
        pad,
        training,
        validation,
        compute_metrics=lambda result: {"length": result.predictions.shape[1]},
    )
    yield check(None, trainer, too_big="shrink")
    trainer.train()
