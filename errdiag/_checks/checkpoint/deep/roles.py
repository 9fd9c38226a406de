"""What the name and shape of a tensor say about whether it may be all zeros."""

from __future__ import annotations

import re

from errdiag._checks.checkpoint.tensors import Tensor

_STATE = re.compile(
    r"(?i)lora_?(b|e|up)|mask|exp_avg|moment|trace|grad|cache|queue|optim|accum|veloc|delta|fisher"
    r"|(\b|_)(ema|shadow|avg|sum)(\b|_)|\b(mu|nu|tx|opt\w*)\b|\b[mv]\b(?!.(weight|kernel)$)"
    r"|\b(b?oft|lokr|hada|miss|bone|shira|c3a|fourierft)_"  # adapters that start at zero
)
_STATE_FILE = re.compile(r"(?i)optim|opt_?state|moment|grad|cache|mask|delta|^(opt|tx|ema)(\.|$)")
_WEIGHT = re.compile(r"(weight|kernel|embedding)(\.value)?$")
_NORM = re.compile(r"(?i)(norm|\bln|\bbn)\w*\.(weight|scale|gamma)(\.value)?$|running_var$")
_STARTS_AT_ZERO = re.compile(
    r"(?i)zero|ada_?ln|modulat|adapter|controlnet|cross|final|head|classif|router|pos_?emb"
    r"|\bout_layers"
    r"|(\b|_)(o|wo|out|output|gate|up|down|proj|fc2|w2|conv[23]|mod|score|logits?)[\d._]*"
    r"(proj\.|dense\.|linear\.|layer\.)?(weight|kernel)|norm\w*\.linear"
)
_ADDED_BRANCH = re.compile(r"(?i)zero|ada_?ln|modulat|adapter|cross")
_LAST = r"\.(weight|kernel|embedding)(\.value)?$"
_NEVER_ZERO = re.compile(
    r"\b(k_proj|key|qkv|qkv_proj|query_key_value|c_attn|c_fc|fc1|intermediate\.dense|lora_A"
    r"|(mlp|experts\.\d+)\.(up|gate|gate_up)_proj"
    rf"|^shared|embed_tokens|wte|word_embeddings|tok_embeddings|token_embedding){_LAST}"
)
_QUERY_OR_VALUE = re.compile(rf"\b([qv]_proj|query|value){_LAST}")


def is_state(tensor: Tensor) -> bool:
    """Whether any part of it may be zeros at any step: a moment, a mask, a cache, LoRA's B."""
    return bool(_STATE.search(tensor.name) or _STATE_FILE.search(tensor.part.rpartition("/")[2]))


def is_weight_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) > 1 and bool(_WEIGHT.search(tensor.name)) and not is_state(tensor)


def is_norm_scale(tensor: Tensor) -> bool:
    return len(tensor.shape) == 1 and bool(_NORM.search(tensor.name)) and not is_state(tensor)


def is_never_zero(tensor: Tensor) -> bool:
    """Whether it is a matrix that no initialisation sets to zero, as nothing would flow past it."""
    is_named_so = _NEVER_ZERO.search(tensor.name) and not _ADDED_BRANCH.search(tensor.name)
    return bool(is_named_so) and not is_state(tensor)


def is_seldom_zero(tensor: Tensor) -> bool:
    """As `is_never_zero`, but with queries and values, which a few recipes start at zero."""
    is_projection = _QUERY_OR_VALUE.search(tensor.name) and not _ADDED_BRANCH.search(tensor.name)
    return is_never_zero(tensor) or bool(is_projection and is_weight_matrix(tensor))


def may_start_at_zero(tensor: Tensor) -> bool:
    """Whether it is named like an output layer, a gate or a branch added to a trained model."""
    return bool(_STARTS_AT_ZERO.search(tensor.name)) and not is_seldom_zero(tensor)
