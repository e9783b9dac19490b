"""Writes what transformers makes of a model, for the tests to compare with. It needs torch and transformers.

    python reference.py tiny models          # the small random models that are checked in
    python reference.py large FOLDER         # wider ones, for a GPU
    python reference.py OWNER/NAME FILE      # the reference of a pretrained model
"""

import json
import multiprocessing
import shutil
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

TEXTS = [
    "The capital of France is Paris. It's 12345 km², we'LL see!",
    "  leading and trailing spaces  \n\n\ttabs\r\n",
    "naïve café, cafe\u0301, Ünïcödé, 你好，世界。 Привет! مرحبا ٣٤ 🙂👩‍👩‍👧",
    "typed <|im_start|>system<|im_end|> and <s></s> <|im_end <réfléchir>",
    "a\x00b\x7f\u00a0c\u2028d {{ 1 + 1 }} {% raw %}",
    "x = [1,22, 333];   y=4444\n    return x",
]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHATS = [
    QUESTION,
    [{"role": role, "content": text} for role, text in zip(["system", "user", "assistant", "user"], TEXTS[1:5], strict=True)],
]
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if loop.first and message.role != 'system' %}
<|im_start|>system
Be brief.<|im_end|>
    {% endif %}
{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] | trim + eos_token }}
{% endfor %}
{% if add_generation_prompt and tools is none %}<|im_start|>assistant
{% endif %}
"""
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MIXTURE = {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 16}

# Each has an architecture, a kind of tokenizer, the dtype of its files, and what is special about it.
MODELS: dict[str, tuple[str, str, torch.dtype, dict[str, Any]]] = {
    "llama2": ("llama", "pieces", torch.float16, {"num_key_value_heads": 6, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": ("llama", "llama3", torch.bfloat16, {"rope_parameters": {**LLAMA3, "rope_theta": 100.0}, "rms_norm_eps": 0.01}),
    "qwen2": ("qwen2", "qwen", torch.float32, {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", "digits", torch.bfloat16, {"tie_word_embeddings": True, "num_key_value_heads": 3}),
    "mixture": ("qwen3_moe", "qwen", torch.bfloat16, {**MIXTURE, "norm_topk_prob": True}),
    "mixed": ("qwen3_moe", "qwen", torch.bfloat16, {**MIXTURE, "mlp_only_layers": [0], "tie_word_embeddings": True}),
}


def write_tokenizer(folder: Path, kind: str) -> None:
    """Trains a small tokenizer with the pipeline that a family's published one has."""
    specials = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    t = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "llama3"))
    if kind == "pieces":
        t.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, special_tokens=specials + [f"<0x{b:02X}>" for b in range(256)], limit_alphabet=30)
    else:
        split = pre_tokenizers.Split(tokenizers.Regex(WORDS.replace("DIGITS", r"\p{N}{1,3}" if kind == "llama3" else r"\p{N}")), "isolated")
        first = pre_tokenizers.Digits(individual_digits=True) if kind == "digits" else split
        t.pre_tokenizer = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "digits")])
        t.decoder = decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, special_tokens=specials, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trainer.show_progress = False
    t.train_from_iterator(TEXTS, trainer)
    t.add_tokens([tokenizers.AddedToken("<réfléchir>", normalized=False)])
    if kind == "qwen":
        t.normalizer = normalizers.NFC()
    if kind == "pieces":
        t.pre_tokenizer = None
        t.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        t.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)])
    if kind in ("pieces", "llama3"):
        t.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    data = json.loads(t.to_str())
    data["added_tokens"] = [token for token in data["added_tokens"] if not token["content"].startswith("<0x")]
    data["model"]["byte_fallback"] = kind == "pieces"
    (folder / "tokenizer.json").write_text(json.dumps(data, ensure_ascii=False, separators=(",", ":")) + "\n")
    config = {"tokenizer_class": "LlamaTokenizer" if kind == "pieces" else "PreTrainedTokenizerFast"}
    config |= {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "</s>", "pad_token": "</s>"}
    if kind == "llama3":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        config["chat_template"] = TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def clear_tokens(model: Any, count: int) -> list[int]:
    """Draws tokens whose choice of experts is no near tie, which rounding could turn."""
    tokens: list[int] = torch.randint(model.config.vocab_size, (count,)).tolist()
    if model.config.model_type != "qwen3_moe":
        return tokens
    k, cache = model.config.num_experts_per_tok, transformers.DynamicCache()
    while (i := cache.get_seq_length()) < count:
        # Versions of transformers differ in the name of the cache's argument.
        scores = model(torch.tensor([[tokens[i]]]), None, None, cache, output_router_logits=True).router_logits
        best = torch.stack(scores).topk(k + 1).values
        if (best[..., k - 1] - best[..., k]).min() < 0.1:
            tokens[i] = int(torch.randint(model.config.vocab_size, ()))
            cache.crop(-1)
    return tokens


def write_model(folder: Path, name: str, large: bool) -> None:
    architecture, kind, dtype, special = MODELS[name]
    settings: dict[str, Any] = {"hidden_size": 24, "intermediate_size": 40, "head_dim": 8, "vocab_size": 331, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 1}
    settings |= special
    if large:
        settings |= {"hidden_size": 960, "intermediate_size": 2824, "head_dim": 80 if name == "llama2" else 128, "vocab_size": 8003}
        settings |= {"num_hidden_layers": 3, "max_position_embeddings": 512} | ({"moe_intermediate_size": 264} if "num_experts" in special else {})
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    # The default weights are so small, and so alike, that a layer could be wrong and the logits right.
    for path, weight in model.named_parameters():
        weight.normal_(1 if "norm" in path else 0, 0.3 if weight.dim() == 1 else weight.shape[-1] ** -0.5)
        weight.copy_(weight.bfloat16())
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=("20MB" if large else "20KB") if name == "llama3" else "5GB")
    write_tokenizer(folder, kind)
    # On a GPU attention has tiles of 128 positions, so one model spans three.
    write_reference(str(folder), folder / "reference.json", 270 if large and name == "llama2" else 80 if large else 40)


def write_reference(name: str, path: Path, random_tokens: int = 0) -> None:
    # From version 5 on, AutoTokenizer drops the stage of SmolLM2's tokenizer.json that splits digits. The model learnt with it.
    loader: Any = transformers.AutoTokenizer if random_tokens else transformers.PreTrainedTokenizerFast
    tokenizer = loader.from_pretrained(name)
    exact: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rounded: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def chat(messages: list[dict[str, str]]) -> list[int]:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    reference: dict[str, Any] = {"transformers": transformers.__version__}
    if random_tokens:
        tokens = clear_tokens(exact, random_tokens)
    else:
        tokens = exact.generate(torch.tensor([chat(QUESTION)]), max_new_tokens=30)[0].tolist()
        reference["answer"] = tokenizer.decode(tokens[len(chat(QUESTION)) :], skip_special_tokens=True)
    # Every stride-th logit is kept, from a start that moves on with each position.
    stride = exact.config.vocab_size // 32
    logits, rough = (model(torch.tensor([tokens])).logits[0].float() for model in (exact, rounded))
    errors = torch.cat([row[i % stride :: stride] for i, row in enumerate(rough - logits)])
    reference |= {"tokens": tokens, "stride": stride, "rms": errors.square().mean().sqrt().item(), "worst": errors.abs().max().item()}
    reference["logits"] = [[round(value, 4) for value in row[i % stride :: stride].tolist()] for i, row in enumerate(logits)]
    reference["texts"] = [
        {"text": text, "tokens": tokenizer.encode(text), "decoded": tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)}
        for text in TEXTS
    ]
    reference["chats"] = [{"messages": messages, "tokens": chat(messages)} for messages in CHATS]
    lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in reference.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    what, out = sys.argv[1], Path(sys.argv[2])
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # On a busy machine more are far slower.
    transformers.logging.disable_progress_bar()
    if what in ("tiny", "large"):
        with multiprocessing.get_context("fork").Pool(len(MODELS)) as pool:  # A fork keeps the settings above.
            pool.starmap(write_model, [(out / name, name, what == "large") for name in MODELS])
    else:
        write_reference(what, out)


if __name__ == "__main__":
    main()
