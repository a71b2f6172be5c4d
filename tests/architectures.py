"""Tiny random versions of current architectures, each with its family's real chat template."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.templates import tokenizer_for

VOCABULARY = 512
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 48,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
ROUTED |= {"first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.25},
}
PER_LAYER = {"global_head_dim": 16, "hidden_size_per_layer_input": 8}
PER_LAYER |= {"vocab_size_per_layer_input": VOCABULARY}

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 16}


def longrope(switch):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 32.0]}
    length = {"original_max_position_embeddings": switch}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4096 / switch}
    return length | {"rope_parameters": rope | factors | length}


def last_ids(*kinds):
    return {f"{kind}_token_id": VOCABULARY - 1 - i for i, kind in enumerate(kinds)}


QWEN = {"vision_config": QWEN_VISION, **last_ids("image", "video", "vision_start", "vision_end")}
IMAGE = {"image_token_index": VOCABULARY - 1}

# By `model_type`: TRL's template, the text model's settings, and those of a wrapper around it.
FAMILIES = {
    "llama": ("llama3_2", {}, None),
    "mistral": ("mistral", {"sliding_window": 16}, None),
    "mixtral": ("mistral", {"num_local_experts": 4}, None),
    "mistral3": (
        "mistral_medium_3_5",
        {"model_type": "mistral"},
        IMAGE | {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}},
    ),
    "qwen2": ("qwen2_5", {}, None),
    "qwen3": ("qwen3", {}, None),
    "qwen3_moe": ("qwen3", EXPERTS | {"num_experts": 4}, None),
    "qwen3_vl": ("qwen3_vl", {"rope_parameters": MROPE}, QWEN),
    "qwen3_5": ("qwen3_5_think", LINEAR, QWEN),
    "gemma2": ("gemma", WINDOW, None),
    "gemma3": ("gemma3", WINDOW, IMAGE | {"vision_config": VISION, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", WINDOW | PER_LAYER, last_ids("image", "video", "audio")),
    "phi3": ("phi3_5", longrope(512), None),
    "gpt_oss": ("gptoss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "deepseek_v3": ("deepseekv3", ROUTED | LATENT, None),
    "glm4_moe": ("glm4moe", ROUTED, None),
    "olmo3": ("olmo3_think", WINDOW, None),
    "cohere2": ("cohere2", WINDOW, None),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, None),
    "llava_next": ("llava_next", {"model_type": "llama"}, IMAGE | {"vision_config": VISION}),
}


def auto_class(family):
    return AutoModelForImageTextToText if FAMILIES[family][2] else AutoModelForCausalLM


def save_family(family, folder):
    """Writes it as its makers publish it, image encoder included, and returns the path."""
    template, text, wrapper = FAMILIES[family]
    settings = {"text_config": TEXT | text, **wrapper} if wrapper else TEXT | text
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto_class(family).from_config(AutoConfig.for_model(family, **settings))
    model.save_pretrained(folder)
    tokenizer_for(template).save_pretrained(folder)
    return str(folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(10, 40, device=model.device)[None]).logits.cpu()


def greedy(model, ids, count, enders=()):
    """One prompt, with no cache and no padding: each token from a pass over the whole text."""
    written = []
    with torch.no_grad():
        while len(written) < count:
            output = model(input_ids=torch.tensor([ids + written]), use_cache=False)
            if (token := output.logits[0, -1].argmax().item()) in enders:
                break
            written.append(token)
    return written
