"""Tiny random models."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def causal_lm(family="llama", **settings):
    config = transformers.AutoConfig.for_model(family, **_SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    config = transformers.T5Config(
        vocab_size=256, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def llava():
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.LlavaConfig(
        vision_config=vision | {"image_size": 32, "patch_size": 16},
        text_config=_SIZES | {"model_type": "llama"},
        image_token_index=300,
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def gemma3(**settings):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        vision_config=vision | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8},
        text_config=_SIZES | {"intermediate_size": 128} | settings,
        mm_tokens_per_image=4,
        image_token_index=300,
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def qwen3_5(**settings):
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        vision_config=vision | {"out_hidden_size": 64, "patch_size": 4, "temporal_patch_size": 1},
        text_config=_SIZES | {"vocab_size": 320} | settings,
        image_token_id=300,
    )
    return transformers.Qwen3_5ForConditionalGeneration(config).eval()


def gemma4(**settings):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
    config = transformers.Gemma4Config(
        vision_config=vision | {"patch_size": 4, "pooling_kernel_size": 2},
        text_config=_SIZES | {"pad_token_id": 0} | settings,
        image_token_id=200,
    )
    return transformers.Gemma4ForConditionalGeneration(config).eval()


def byte_tokenizer(chat_template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=chat_template
    )


def logits(model):
    ids = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(1)).to(model.device)
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(ids, **extra).logits


_EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
}
MOE_FAMILIES = list(_EXPERTS)


def moe(family="qwen3_moe", **settings):
    model = causal_lm(family, num_experts_per_tok=2, **_EXPERTS[family] | settings)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." in name:  # large enough to matter, and biases too
                parameter.normal_(std=0.1)
    return model
