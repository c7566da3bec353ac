"""A tiny decoder laid out as litert-torch exports one, with its tokenizers, its bundle and some text."""

import functools
import io
import json
from typing import NamedTuple

import numpy as np

import qtool
from qtool.model import Model, Operator, Signature, Tensor, constant
from tests.support.builder import Builder

WIDTH, HIDDEN, HEADS, BLOCKS, VOCABULARY = 64, 128, 2, 2, 192
HEAD = WIDTH // HEADS
WORDS = ["<unk>", "<s>", "</s>", *(a + b + c for a in "bdfgklm" for b in "aeiou" for c in "nprstv")][:VOCABULARY]


class Layout(NamedTuple):
    prefills: tuple[int, ...] = (8,)
    context: int = 32
    mask: str | None = "float32"
    tied: bool = True
    separate_embedder: bool = False
    cap: float | None = None  # on the logits, as in Gemma 2
    tokens: str = "tokens"
    cache_suffix: str = ""  # of the outputs' names


@functools.cache
def parameters():
    """Every matrix has a few strong directions and every gain a few large channels, as trained ones do."""
    random = np.random.default_rng(0)

    def matrix(rows, columns, size=1.0):
        mixing = np.geomspace(1, 0.1, columns)[:, None] * random.normal(size=(columns, columns))
        values = random.normal(size=(rows, columns)) @ mixing
        return size * values / np.sqrt(np.square(values).sum(1).mean())

    def gain():
        return np.exp(random.normal(0, 0.6, WIDTH)) / 1.4

    values = {"table": matrix(VOCABULARY, WIDTH, 1.5), "head": matrix(VOCABULARY, WIDTH, 1.5), "norm": gain()}
    for block in range(BLOCKS):
        own = {name: matrix(WIDTH, WIDTH) for name in "qkvo"} | {"norm1": gain(), "norm2": gain()}
        own |= {"gate": matrix(HIDDEN, WIDTH), "up": matrix(HIDDEN, WIDTH), "down": matrix(WIDTH, HIDDEN)}
        values |= {f"{name}{block}": array for name, array in own.items()}
    return {name: constant(name, array) for name, array in values.items()}


class _Signature(Builder):
    def __init__(self, layout, length):
        super().__init__(name="decode" if length == 1 else f"prefill_{length}")
        self.layout, self.length, self.callees, self.outputs = layout, length, [], {}
        self.own = {name: tensor.replace() for name, tensor in parameters().items()}

    def build(self):
        layout, length = self.layout, self.length
        if layout.separate_embedder:
            x = self.input((1, length, WIDTH), name="embeddings")
        else:
            x = self.embed(self.input((1, length), "int32", layout.tokens))
        positions = self.input((length,), "int32", "input_pos")
        mask = self.mask(positions)
        start = self.op("SLICE", [positions, [0], [1]], (1,), "int32")
        for block in range(BLOCKS):
            normed = self.norm(x, f"norm1{block}")
            keys, values = (self.cached(self.heads(self.layer(normed, f"{n}{block}")), n, block, start) for n in "kv")
            if length > 1 and block == BLOCKS - 1:
                return self.signature()
            scores = self.op(
                "BATCH_MATMUL", [self.heads(self.layer(normed, f"q{block}")), keys], mask.shape, adj_y=True
            )
            scores.shape = (1, HEADS, length, layout.context)
            weights = self.op("SOFTMAX", [self.op("ADD", [scores, mask])], beta=HEAD**-0.5)
            mixed = self.op("BATCH_MATMUL", [weights, values], (1, HEADS, length, HEAD))
            mixed = self.reshape(self.op("TRANSPOSE", [mixed, [0, 2, 1, 3]], (1, length, HEADS, HEAD)), *x.shape)
            x = self.op("ADD", [x, self.layer(mixed, f"o{block}")])
            normed = self.norm(x, f"norm2{block}")
            gate = self.layer(normed, f"gate{block}")
            gated = self.op(
                "MUL", [self.op("MUL", [gate, self.op("LOGISTIC", [gate])]), self.layer(normed, f"up{block}")]
            )
            x = self.op("ADD", [x, self.layer(gated, f"down{block}")])
        logits = self.layer(self.norm(x, "norm"), "table" if layout.tied else "head")
        if layout.cap:
            logits = self.op("MUL", [self.op("TANH", [self.op("MUL", [logits, 1 / layout.cap])]), layout.cap])
        self.outputs["logits"] = logits
        return self.signature()

    def signature(self):
        graph = self.finish(*self.outputs.values())
        return Signature(graph.name, graph, {tensor.name: tensor for tensor in graph.inputs}, self.outputs)

    def reshape(self, x, *shape):
        return self.op("RESHAPE", [x, shape], shape, x.dtype)

    def embed(self, tokens):
        rows = self.op("EMBEDDING_LOOKUP", [self.reshape(tokens, self.length), self.own["table"]], (self.length, WIDTH))
        return self.op("MUL", [self.reshape(rows, 1, self.length, WIDTH), 4.0])

    def mask(self, positions):
        shape = (1, 1, self.length, self.layout.context)
        if self.layout.mask == "float32":
            return self.input(shape, name="mask")
        if self.layout.mask == "bool":
            visible = self.input(shape, "bool", "mask")
        else:
            column = self.reshape(positions, 1, 1, self.length, 1)
            visible = self.op("LESS_EQUAL", [np.arange(shape[-1]), column], shape, "bool")
        return self.op("SELECT_V2", [visible, 0.0, -1e30], shape)

    def layer(self, x, name):
        shape = (*x.shape[:-1], self.own[name].shape[0])
        return self.op("FULLY_CONNECTED", [x, self.own[name], None], shape, name=f"{name}/out", keep_num_dims=True)

    def heads(self, x):
        split = self.reshape(x, 1, self.length, HEADS, HEAD)
        return self.op("TRANSPOSE", [split, [0, 2, 1, 3]], (1, HEADS, self.length, HEAD))

    def cached(self, x, kind, block, start):
        cache = self.input((1, HEADS, self.layout.context, HEAD), name=f"kv_cache_{kind}_{block}")
        at = self.op("CONCATENATION", [[0, 0], start, [0]], (4,), "int32", axis=0)
        written = self.op("DYNAMIC_UPDATE_SLICE", [cache, x, at], cache.shape)
        self.outputs[cache.name + self.layout.cache_suffix] = written
        return written

    def norm(self, x, name):
        body = Builder(name=name)
        inner, gain = body.input(x.shape), body.input((WIDTH,))
        mean = body.op("MEAN", [body.op("MUL", [inner, inner]), [2]], (1, self.length, 1), keep_dims=True)
        scaled = body.op("MUL", [inner, body.op("RSQRT", [body.op("ADD", [mean, 1e-5])])])
        self.callees.append(body.finish(body.op("MUL", [scaled, gain])))
        output, called = Tensor(f"{name}/out", x.shape), {"decomposition_subgraph_index": self.callees[-1]}
        options = {"name": "test.rms_norm", "composite_attributes": b"\0\0\0\x01\0\x24\x01"}
        self.graph.operators.append(Operator("STABLEHLO_COMPOSITE", [x, self.own[name]], [output], options, 1, called))
        return output


def decoder(layout):
    builders = [_Signature(layout, length) for length in (*layout.prefills, 1)]
    signatures = [builder.build() for builder in builders]
    return Model([*(each.graph for each in signatures), *(g for b in builders for g in b.callees)], signatures)


def embedder(layout):
    builder = _Signature(layout, 1)
    builder.graph.name = "embedder"
    builder.outputs["embeddings"] = builder.embed(builder.input((1, 1), "int32", "token_ids"))
    signature = builder.signature()
    return Model([signature.graph], [signature])


def hugging_face_tokenizer():
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "<unk>"}
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    document = {"version": "1.0", **unused, "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    return json.dumps(document | {"model": model}).encode()


def sentencepiece_tokenizer():
    import sentencepiece

    stream, options = io.BytesIO(), {"model_type": "word", "normalization_rule_name": "identity", "minloglevel": 2}
    lines = iter([" ".join(WORDS[3:])])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=stream, vocab_size=VOCABULARY, **options
    )
    return stream.getvalue()


def write_bundle(folder, layout, sentencepiece=False, encoder=None):
    """With Google's own builder. The model and the tokenizer are also left in the folder."""
    from litert_lm_builder import LitertLmFileBuilder, TfLiteModelType

    builder = LitertLmFileBuilder()
    tokens = "start_token { token_ids { ids: 1 } } stop_tokens { token_ids { ids: 2 } }"
    (folder / "metadata.pbtext").write_text(f"{tokens} max_num_tokens: {layout.context}")
    builder.add_llm_metadata(str(folder / "metadata.pbtext"))
    if layout.cache_suffix:
        names = [f"kv_cache_{kind}_{block}" for kind in "kv" for block in range(BLOCKS)]
        pairs = (
            f'state_buffers {{ decode_input_name: "{n}" decode_output_name: "{n}{layout.cache_suffix}" }}'
            for n in names
        )
        (folder / "executor.pbtext").write_text(f"llm_executor_metadata {{ {' '.join(pairs)} }}")
        builder.add_executor_metadata(str(folder / "executor.pbtext"))
    tokenizer = folder / ("tokenizer.model" if sentencepiece else "tokenizer.json")
    tokenizer.write_bytes(sentencepiece_tokenizer() if sentencepiece else hugging_face_tokenizer())
    (builder.add_sentencepiece_tokenizer if sentencepiece else builder.add_hf_tokenizer)(str(tokenizer))
    qtool.save(decoder(layout), folder / "model.tflite")
    builder.add_tflite_model(str(folder / "model.tflite"), TfLiteModelType.PREFILL_DECODE)
    if layout.separate_embedder:
        qtool.save(embedder(layout), folder / "embedder.tflite")
        builder.add_tflite_model(str(folder / "embedder.tflite"), TfLiteModelType.EMBEDDER)
    if encoder:
        qtool.save(encoder, folder / "encoder.tflite")
        builder.add_tflite_model(str(folder / "encoder.tflite"), TfLiteModelType.VISION_ENCODER)
    (folder / "notes.bin").write_bytes(bytes(range(256)))
    builder.add_generic_binary_data(str(folder / "notes.bin"))
    with (folder / "model.litertlm").open("wb") as stream:
        builder.build(stream)
    return folder / "model.litertlm"


def words(count, seed):
    """A few are frequent and most are rare."""
    chances = 1 / np.arange(2, VOCABULARY - 1)
    return " ".join(np.random.default_rng(seed).choice(WORDS[3:], count, p=chances / chances.sum()))
