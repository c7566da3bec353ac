"""Calibrates and compares a decoder of Llama 3.2 1B's shape, with random weights: python -m benchmarks.language

It has no rotary embeddings, which cost next to nothing. The whole takes 5 GB of disk, and 15 while it compares.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import qtool
from benchmarks.processes import usage
from qtool.model import LazyBuffer, Model, Signature, Tensor
from tests.support.builder import Builder

WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD = 2048, 8192, 32, 8, 64
LAYERS, VOCABULARY, PREFILL, CACHE = 16, 128_256, 128, 4096


def random_matrix(seed, rows, columns):
    """It is drawn while it is written, and keeps the signal's size."""

    def slabs():
        random = np.random.default_rng(seed)
        for start in range(0, rows, 256):
            yield random.standard_normal((min(256, rows - start), columns), np.float32) * np.float32(columns**-0.5)

    return LazyBuffer(4 * rows * columns, slabs)


class Decoder(Builder):
    """One signature, laid out as litert-torch exports it. Signatures share the buffers in `matrices`."""

    def __init__(self, length, matrices):
        super().__init__(name="decode" if length == 1 else f"prefill_{length}")
        self.length, self.matrices, self.outputs = length, matrices, {}

    def signature(self, layers, vocabulary):
        length, table = self.length, self.matrix("table", vocabulary, WIDTH)
        tokens = self.reshape(self.input((1, length), "int32", "tokens"), length)
        x = self.reshape(self.op("EMBEDDING_LOOKUP", [tokens, table], (length, WIDTH)), 1, length, WIDTH)
        start = self.op("SLICE", [self.input((length,), "int32", "input_pos"), [0], [1]], (1,), "int32")
        at = self.op("CONCATENATION", [[0, 0], start, [0]], (4,), "int32", axis=0)
        mask = self.input((1, 1, length, CACHE), name="mask")
        for block in range(layers):
            normed = self.norm(x)
            keys, values = (self.cached(normed, f"{kind}_{block}", at) for kind in "kv")
            if length > 1 and block == layers - 1:
                break
            mixed = self.attend(self.heads(normed, f"q_{block}", HEADS), keys, values, mask)
            x = self.op("ADD", [x, self.layer(mixed, f"o_{block}", WIDTH)])
            normed = self.norm(x)
            gate, up = (self.layer(normed, f"{name}_{block}", HIDDEN) for name in ("gate", "up"))
            gated = self.op("MUL", [self.op("MUL", [gate, self.op("LOGISTIC", [gate])]), up])
            x = self.op("ADD", [x, self.layer(gated, f"down_{block}", WIDTH)])
        if length == 1:
            self.outputs["logits"] = self.layer(self.norm(x), "table", vocabulary)
        graph = self.finish(*self.outputs.values())
        return Signature(graph.name, graph, {tensor.name: tensor for tensor in graph.inputs}, self.outputs)

    def matrix(self, name, *shape):
        return Tensor(name, shape, data=self.matrices.setdefault(name, random_matrix(len(self.matrices), *shape)))

    def layer(self, x, name, units):
        operands = [x, self.matrix(name, units, x.shape[-1]), None]
        return self.op("FULLY_CONNECTED", operands, (1, self.length, units), keep_num_dims=True)

    def reshape(self, x, *shape):
        return self.op("RESHAPE", [x, shape], shape, x.dtype)

    def swapped(self, x):
        return self.op("TRANSPOSE", [x, [0, 2, 1, 3]], (1, x.shape[2], x.shape[1], HEAD))

    def norm(self, x):
        mean = self.op("MEAN", [self.op("MUL", [x, x]), [2]], (1, self.length, 1), keep_dims=True)
        return self.op("MUL", [x, self.op("RSQRT", [self.op("ADD", [mean, 1e-5])])])

    def heads(self, x, name, count):
        return self.swapped(self.reshape(self.layer(x, name, count * HEAD), 1, self.length, count, HEAD))

    def cached(self, x, name, at):
        cache = self.input((1, KEY_HEADS, CACHE, HEAD), name=f"kv_cache_{name}")
        self.outputs[cache.name] = self.op(
            "DYNAMIC_UPDATE_SLICE", [cache, self.heads(x, name, KEY_HEADS), at], cache.shape
        )
        return self.outputs[cache.name]

    def attend(self, queries, keys, values, mask):
        rows = (group := HEADS // KEY_HEADS) * self.length
        queries = self.reshape(queries, 1, KEY_HEADS, rows, HEAD)
        scores = self.op("BATCH_MATMUL", [queries, keys], (1, KEY_HEADS, rows, CACHE), adj_y=True)
        masks = self.op("CONCATENATION", [mask] * group, (1, 1, rows, CACHE), axis=2)
        weights = self.op("SOFTMAX", [self.op("ADD", [self.op("MUL", [scores, HEAD**-0.5]), masks])], beta=1.0)
        mixed = self.reshape(self.op("BATCH_MATMUL", [weights, values], queries.shape), 1, HEADS, self.length, HEAD)
        return self.reshape(self.swapped(mixed), 1, self.length, WIDTH)


def write_case(folder, layers, vocabulary):
    matrices = {}
    signatures = [Decoder(length, matrices).signature(layers, vocabulary) for length in (PREFILL, 1)]
    qtool.save(Model([each.graph for each in signatures], signatures), folder / "model.tflite")
    words = {"type": "WordLevel", "vocab": {f"w{token}": token for token in range(vocabulary)}, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
    tokens = np.random.default_rng(0).integers(vocabulary, size=30_000)
    (folder / "text.txt").write_text(" ".join(f"w{token}" for token in tokens))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    parser.add_argument("--samples", help="passages of 256 tokens, in place of each command's default")
    parser.add_argument("--threads", default="2")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="qtool-") as name:
        write_case(folder := Path(name), given.layers, given.vocabulary)
        model, result, text = (folder / each for each in ("model.tflite", "result.tflite", "text.txt"))
        form = ["--weights", "int4", "--block-size", "32", "--threads", given.threads]
        commands = {
            "quantize": [model, *form, "--calibration", text, "-o", result],
            "compare": [model, result, "--data", text],
        }
        print(f"{given.layers} layers, {model.stat().st_size / 1e9:.2f} GB of float weights\n")
        print("| Command | Minutes | CPU minutes | GB resident | GB without mapped files |\n|---|---|---|---|---|")
        for command, arguments in commands.items():
            common = ["--tokenizer", folder, *(["--samples", given.samples] if given.samples else [])]
            wall, cpu, resident, own = usage([sys.executable, "-m", "qtool", command, *arguments, *common])
            print(f"| `{command}` | {wall / 60:.1f} | {cpu / 60:.1f} | {resident / 1e9:.2f} | {own / 1e9:.2f} |")


if __name__ == "__main__":
    main()
