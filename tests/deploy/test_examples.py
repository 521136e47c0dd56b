"""The programs in examples/, on one model that has a method for each. They share its build."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deploy_support as c
import torch_npu_backend as npu
import zoo
from harness import projects

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")

EXAMPLES = projects.ROOT / "examples"


class Both(projects.TinyGenerator):
    def __init__(self):
        super().__init__()
        self.classes = nn.Linear(3 * 4 * 4, 10)

    def classify(self, image):
        small = F.interpolate(image, (4, 4), mode="bilinear")
        return self.classes(small.flatten(1).cumsum(1) / 4 + small.flatten(1).sort().values)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    torch.manual_seed(0)
    model, methods = Both().eval(), {"classify": {"args": (torch.ones(1, 3, 6, 9),)}}
    npu.export(model, path=root / "model.npu", methods=methods, **projects.generator_example())
    assert c.deploy(root / "model.npu", root / "app") == 0
    c.build(EXAMPLES, root / "build", options=[f"-DMODEL={root / 'app'}"])
    weights = (root / "app/model.weights").rename(root / "modèle 🙂.weights")
    with torch.no_grad():
        tokens = " ".join(map(str, projects.greedy(model))) + "\n"
    assert len(set(tokens.split())) > 3
    return SimpleNamespace(folder=root / "build", weights=weights, model=model, tokens=tokens)


def run(*command):
    words, environment = list(map(str, command)), {"LC_ALL": "C.UTF-8"}
    done = subprocess.run(words, capture_output=True, encoding="utf-8", env=environment)
    return done.returncode, done.stdout + done.stderr


def test_classify(built, tmp_path):
    pixels, path = torch.randint(256, (6, 9, 3), dtype=torch.uint8), tmp_path / "image.ppm"
    pixels[0, 0] = ord(" ")  # only the first white space belongs to the header
    path.write_bytes(whole := b"P6\n# a comment\n9 6\n255\n" + pixels.numpy().tobytes())
    command = built.folder / "classify", built.weights, path, "classify"
    status, text = run(*command)
    best = built.model.classify(zoo.normalised(pixels.permute(2, 0, 1)[None] / 255))
    best = best[0].softmax(0).topk(5)
    assert (status, list(map(int, text.split()[::2]))) == (0, best.indices.tolist())
    assert list(map(float, text.split()[1::2])) == pytest.approx(best.values.tolist(), abs=1e-4)
    for data, message in [
        (whole[:-1], "is truncated"),
        (b"\x89PNG", "not a binary PPM"),
        (whole.replace(b"9 6", b"6 9"), "must have the shape [1, 3, 6, 9], not [1, 3, 9, 6]"),
    ]:
        path.write_bytes(data)
        status, text = run(*command)
        assert status == 1 and message in text


def check_generation(built, *program):
    assert run(*program, built.weights, projects.NEW_TOKENS, *projects.PROMPT) == (0, built.tokens)
    status, text = run(*program, built.weights, projects.CACHE_LENGTH, *projects.PROMPT)
    assert status == 1 and "error: an index is out of range" in text
    status, text = run(*program, f"{built.weights}x", 1, 1)
    assert status == 1 and f"can't read the weight file {built.weights}x" in text


def test_generate(built):
    check_generation(built, built.folder / "generate")


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_generate_from_java(built, tmp_path):
    if not list(built.folder.glob("*npu_jni.*")):
        pytest.skip("CMake found no jni.h: set JAVA_HOME")
    quick = "-XX:TieredStopAtLevel=1"
    sources = (EXAMPLES / "java").glob("*.java")
    assert run(shutil.which("javac"), f"-J{quick}", "-d", tmp_path, *sources) == (0, "")
    settings = quick, "-Xcheck:jni", f"-Djava.library.path={built.folder}", "-cp", tmp_path
    check_generation(built, shutil.which("java"), *settings, "Generate")
