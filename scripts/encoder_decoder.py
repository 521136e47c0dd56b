"""Whisper or T5 with its encoder and decoder compiled: the text beside eager's, and where it ran.

    python scripts/encoder_decoder.py openai/whisper-tiny --audio speech.wav --device hexagon
    python scripts/encoder_decoder.py google-t5/t5-small --device hexagon \\
        --text "translate English to German: The house is wonderful."
"""

import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch

import chat
import harness
import torch_npu_backend as npu
import zoo


def read_speech(path: Path, rate: int) -> np.ndarray:
    try:
        with wave.open(str(path)) as file:
            if (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, rate):
                return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)
    except (OSError, EOFError, wave.Error) as error:
        raise zoo.ModelError(f"can't read {path} as a WAV file: {error}") from error
    raise zoo.ModelError(f"{path} must have one channel of 16-bit samples at {rate} Hz")


def run(model: Any, inputs: zoo.Inputs, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and the encoder's result."""
    encoded: list[torch.Tensor] = []
    with model.get_encoder().register_forward_hook(lambda _, __, out: encoded.append(out[0])):
        ids = model.generate(**inputs, max_new_tokens=tokens, disable_compile=True)
    return ids[0], encoded[-1]


@torch.no_grad()
def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("model", help="a name on the hub, or a folder")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--audio", type=Path, help="English speech, as a WAV file")
    given.add_argument("--text")
    parser.add_argument("--tokens", type=harness.positive_int, default=24)
    arguments = parser.parse_args()
    tokenizer = chat.pretrained("AutoTokenizer", arguments.model)
    if arguments.audio:
        extractor = chat.pretrained("AutoFeatureExtractor", arguments.model)
        speech = read_speech(arguments.audio, rate := extractor.sampling_rate)
        inputs = {**extractor(speech, sampling_rate=rate, return_tensors="pt"), "language": "en"}
        model = chat.pretrained("AutoModelForSpeechSeq2Seq", arguments.model).eval()
    else:
        inputs = dict(tokenizer(arguments.text, return_tensors="pt"))
        model = chat.pretrained("AutoModelForSeq2SeqLM", arguments.model).eval()

    wanted, wanted_states = run(model, inputs, arguments.tokens)
    options = harness.backend_options(arguments)
    for module in (model, model.get_encoder()):
        module.forward = torch.compile(module.forward, backend="npu", options=options)
    ids, states = run(model, inputs, arguments.tokens)

    error, _ = harness.compare(states, wanted_states)
    eager, ours = (tokenizer.decode(x, skip_special_tokens=True) for x in (wanted, ids))
    if arguments.json:
        harness.print_json(eager=eager, npu=ours, error=error, report=npu.report().to_dict())
    else:
        print(f"{npu.report()}\n\neager: {eager}\nnpu:   {ours}\nThe encoder's error: {error:.2%}")
    if ours != eager:
        raise harness.MeasurementError("the text is not eager's")


if __name__ == "__main__":
    harness.run_script(main)
