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
    per_layer: bool = False  # each block also takes an embedding, as in Gemma 3n
    span: bool = False  # a param_tensor says where the caches are written, as in exports for the GPU
    window: int = 0  # of the first block; with masks among the inputs, its cache is a ring of so many slots
    recurrent: bool = False  # the first block has Qwen3.5's state too
    is_open: bool = False  # the length of the caches is dynamic
    split: bool = False  # an auxiliary model makes the masks and writes the caches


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
        masks = [self.mask(positions)] * BLOCKS
        if layout.window:
            masks[0] = self.local_mask(positions, masks[0])
        start = self.start(positions)
        extra = self.input((1, length, BLOCKS, WIDTH), name="per_layer_embeddings") if layout.per_layer else None
        for block, mask in enumerate(masks):
            if extra:
                own = self.op("SLICE", [extra, [0, 0, block, 0], [1, length, 1, WIDTH]], (1, length, 1, WIDTH))
                x = self.op("ADD", [x, self.reshape(own, *x.shape)])
            normed = self.norm(x, f"norm1{block}")
            new = {kind: self.heads(self.layer(normed, f"{kind}{block}")) for kind in "kv"}
            keys, values = (self.cached(new[kind], kind, block, start) for kind in "kv")
            if length > 1 and block == BLOCKS - 1:
                return self.signature()
            queries = self.heads(self.layer(normed, f"q{block}"))
            scores = self.op("BATCH_MATMUL", [queries, keys], (1, HEADS, length, keys.shape[2]), adj_y=True)
            weights = self.op("SOFTMAX", [self.op("ADD", [scores, mask])], beta=HEAD**-0.5)
            mixed = self.op("BATCH_MATMUL", [weights, values], (1, HEADS, length, HEAD))
            if layout.recurrent and not block:
                mixed = self.op("ADD", [mixed, self.recalled(queries, new["k"], new["v"])])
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

    def start(self, positions):
        if not self.layout.span:
            return self.op("SLICE", [positions, [0], [1]], (1,), "int32")
        span = self.reshape(self.input((1, 1, 1, 7), "int32", "param_tensor"), 7)
        return self.op("SUB", [self.op("SLICE", [span, [1], [1]], (1,), "int32"), self.length], dtype="int32")

    def local_mask(self, positions, causal):
        if self.layout.mask:
            width = self.layout.window + self.length * (self.length > 1)
            return self.input((1, 1, self.length, width), name="local_mask")
        column = self.reshape(positions, 1, 1, self.length, 1)
        recent = self.op("GREATER", [np.arange(self.layout.context) + self.layout.window, column], dtype="bool")
        return self.op("SELECT_V2", [recent, causal, -1e30])

    def recalled(self, q, k, v):
        state, gates = self.input((1, HEADS, HEAD, HEAD), name="kv_cache_r_0"), np.ones((1, HEADS, self.length))
        q, k = (self.op("MUL", [self.op("TANH", [each]), HEAD**-0.5]) for each in (q, k))
        output = self.op("CUSTOM", [q, k, v, gates / 2, -gates / 8, state], v.shape)
        self.outputs[state.name] = Tensor("state", state.shape)
        self.graph.operators[-1].custom_code = "gated_delta_update"
        self.graph.operators[-1].outputs.append(self.outputs[state.name])
        return output

    def mask(self, positions):
        shape = (1, 1, self.length, self.layout.context + self.length * self.layout.split)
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
        """What attention reads."""
        is_ring = self.layout.window and self.layout.mask and not block
        slots = self.layout.window if is_ring else self.layout.context
        cache = self.input((1, HEADS, slots, HEAD), name=f"kv_cache_{kind}_{block}")
        if self.layout.split:
            self.outputs[f"kv_slice_{kind}_{block}"] = x
        else:
            written = self.write(cache, x, self.op("FLOOR_MOD", [start, slots], dtype="int32") if is_ring else start)
        if self.layout.split or (is_ring and self.length > 1):
            return self.op("CONCATENATION", [cache, x], (1, HEADS, slots + self.length, HEAD), axis=2)
        return written

    def write(self, cache, x, start):
        at = self.op("CONCATENATION", [[0, 0], start, [0]], (4,), "int32", axis=0)
        written = self.op("DYNAMIC_UPDATE_SLICE", [cache, x, at], cache.shape)
        self.outputs[cache.name + self.layout.cache_suffix] = written
        return written

    def build_mask(self):
        start, context = self.input((), "int32", "time_step"), self.layout.context
        filled = self.op("LESS", [np.tile(np.arange(context), (1, 1, self.length, 1)), start], dtype="bool")
        valid = self.input((1, self.length), "bool", "valid_mask")
        own = self.op("LOGICAL_AND", [np.tri(self.length, dtype=bool)[None, None], valid], dtype="bool")
        visible = self.op("CONCATENATION", [filled, own], (1, 1, self.length, context + self.length), "bool", axis=3)
        self.outputs["mask"] = self.op("SELECT_V2", [visible, 0.0, -1e30])
        return self.signature()

    def build_cache_update(self):
        start = self.start(self.input((self.length,), "int32", "input_pos"))
        for name in (f"{kind}_{block}" for kind in "kv" for block in range(BLOCKS)):
            cache = self.input((1, HEADS, self.layout.context, HEAD), name=f"kv_cache_{name}")
            self.write(cache, self.input((1, HEADS, self.length, HEAD), name=f"kv_slice_{name}"), start)
        return self.signature()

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
    for tensor in (t for each in signatures for t in each.graph.tensors if layout.is_open and not t.is_constant):
        tensor.shape_signature = tuple(-1 if size == layout.context else size for size in tensor.shape)
        tensor.shape = tuple(map(abs, tensor.shape_signature))
    return Model([*(each.graph for each in signatures), *(g for b in builders for g in b.callees)], signatures)


def embedder(layout):
    builder = _Signature(layout, 1)
    builder.graph.name = "embedder"
    builder.outputs["embeddings"] = builder.embed(builder.input((1, 1), "int32", "token_ids"))
    signature = builder.signature()
    return Model([signature.graph], [signature])


def per_layer_embedder(layout):
    builder = _Signature(layout, 1)
    table = builder.weights(VOCABULARY, BLOCKS * WIDTH)
    rows = builder.op("EMBEDDING_LOOKUP", [builder.input((1,), "int32", "token_ids"), table], (1, BLOCKS * WIDTH))
    builder.outputs["embeddings"] = builder.reshape(rows, 1, 1, BLOCKS, WIDTH)
    signature = builder.signature()
    return Model([signature.graph], [signature])


def auxiliary(layout):
    signatures = []
    for length in (*layout.prefills, 1):
        for step in ("mask", "cache_update"):
            signatures.append(getattr(_Signature(layout, length), f"build_{step}")())
            signatures[-1].key = f"decode_{step}" if length == 1 else f"prefill_{step}_{length}"
    return Model([each.graph for each in signatures], signatures)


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


def write_bundle(folder, layout, sentencepiece=False, encoder=None, template=""):
    """With Google's own builder. The model and the tokenizer are also left in the folder."""
    from litert_lm_builder import LitertLmFileBuilder, TfLiteModelType

    builder = LitertLmFileBuilder()
    tokens = "start_token { token_ids { ids: 1 } } stop_tokens { token_ids { ids: 2 } }"
    (folder / "metadata.pbtext").write_text(f"{tokens} max_num_tokens: {layout.context} {template}")
    builder.add_llm_metadata(str(folder / "metadata.pbtext"))
    if layout.cache_suffix or layout.window:
        names = [f"kv_cache_{kind}_{block}" for kind in "kv" for block in range(BLOCKS)]
        pairs = (
            f'state_buffers {{ decode_input_name: "{n}" decode_output_name: "{n}{layout.cache_suffix}" }}'
            for n in names
        )
        window = f"attention_mask_settings {{ sliding_window_size: {layout.window} }}"
        (folder / "executor.pbtext").write_text(f"llm_executor_metadata {{ {' '.join(pairs)} {window} }}")
        builder.add_executor_metadata(str(folder / "executor.pbtext"))
    tokenizer = folder / ("tokenizer.model" if sentencepiece else "tokenizer.json")
    tokenizer.write_bytes(sentencepiece_tokenizer() if sentencepiece else hugging_face_tokenizer())
    (builder.add_sentencepiece_tokenizer if sentencepiece else builder.add_hf_tokenizer)(str(tokenizer))
    qtool.save(decoder(layout), folder / "model.tflite")
    builder.add_tflite_model(str(folder / "model.tflite"), TfLiteModelType.PREFILL_DECODE)
    others = {
        "EMBEDDER": layout.separate_embedder and embedder(layout),
        "PER_LAYER_EMBEDDER": layout.per_layer and per_layer_embedder(layout),
        "AUX": layout.split and auxiliary(layout),
        "VISION_ENCODER": encoder,
    }
    for role in filter(others.get, others):
        qtool.save(others[role], path := folder / f"{role.lower().removeprefix('vision_')}.tflite")
        builder.add_tflite_model(str(path), TfLiteModelType[role])
    (folder / "notes.bin").write_bytes(bytes(range(256)))
    builder.add_generic_binary_data(str(folder / "notes.bin"))
    with (folder / "model.litertlm").open("wb") as stream:
        builder.build(stream)
    return folder / "model.litertlm"


def words(count, seed):
    """A few are frequent and most are rare."""
    chances = 1 / np.arange(2, VOCABULARY - 1)
    return " ".join(np.random.default_rng(seed).choice(WORDS[3:], count, p=chances / chances.sum()))
