"""llama.cpp as a peer: a Llama model written as GGUF, and greedy generation from that file."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import harness

try:
    import gguf
    import llama_cpp
except ImportError as error:
    raise SystemExit(f'error: {error.name} is missing: pip install ".[benchmark]"') from None

KINDS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}

_say_nothing = llama_cpp.llama_log_callback(lambda *_: None)


def write(model: Any, bits: int, path: Path) -> None:
    """With no tokenizer, since the benchmark gives token ids."""
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise harness.MeasurementError("only a Llama with plain rotary positions can be written")
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent pairs, and transformers the two halves of a head.
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            values = halves.transpose(1, 2).flatten(0, 2)
        # As llama.cpp's own quantizer does, this keeps 8 bits in the layer that gives the logits.
        is_head = weight is model.get_output_embeddings().weight
        label = "F32" if weight.dim() == 1 else KINDS[max(bits, 8) if is_head else bits]
        kind = gguf.GGMLQuantizationType[label]
        stored = gguf.quantize(values.contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)


class Peer:
    """Calls llama.cpp's C interface directly, with its default settings and PyTorch's threads."""

    def __init__(self, path: Path, positions: int) -> None:
        llama_cpp.llama_log_set(_say_nothing, None)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not model:
            raise harness.MeasurementError(f"llama.cpp can't load {path}")
        weakref.finalize(self, llama_cpp.llama_model_free, model)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = positions
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(model, settings)
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def logits(self, prompt: Sequence[int]) -> np.ndarray:
        """Of the token after `prompt`."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return self._read(prompt)

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        logits = self.logits(prompt)
        while True:
            yield (token := int(logits.argmax()))
            logits = self._read([token])

    def _read(self, tokens: Sequence[int]) -> np.ndarray:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(ids, len(ids))):
            raise harness.MeasurementError("llama.cpp failed to decode")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))
