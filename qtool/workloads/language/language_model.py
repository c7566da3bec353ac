"""A language model with all that belongs to it, whether that came in a bundle or as separate files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.tokenizer import Tokenizer, bundled_tokenizer, read_tokenizer
from qtool.errors import FileError, UsageError
from qtool.formats.bundle import MODEL, Bundle, Section, needs_extra, read_bundle
from qtool.formats.faults import EXPORT_AGAIN
from qtool.formats.output import PathLike
from qtool.model import Array, Model
from qtool.workloads.language.chat import Template, template_of, with_some_as_chats
from qtool.workloads.language.decoder import Decoder, recognize
from qtool.workloads.language.ports import EMBEDDER, IDS, StateLayout, Unrecognized
from qtool.workloads.language.text import cut_passages, read_text

MAIN, _AUXILIARY = "prefill_decode", "aux"
_DECODERS = (MAIN, "artisan_text_decoder", "")  # old bundles name no role


@dataclass(eq=False)
class LanguageModel:
    models: dict[Section, Model]  # the decoder comes first
    bundle: Bundle | None = None
    tokenizer_path: PathLike | None = None

    @classmethod
    def of_bundle(cls, path: PathLike, tokenizer_path: PathLike | None = None) -> LanguageModel:
        bundle = read_bundle(path)
        sections = sorted(
            bundle.find(MODEL), key=lambda section: (section.role != MAIN, section.role not in _DECODERS, -section.size)
        )
        lm = cls({section: bundle.load(section) for section in sections}, bundle, tokenizer_path)
        lm._require_whole_sections()
        return lm

    @classmethod
    def of_model(cls, model: Model, tokenizer_path: PathLike | None = None) -> LanguageModel:
        return cls({Section(MODEL, MAIN, 0, 0): model}, None, tokenizer_path)

    def with_models(self, models: Mapping[Section, Model]) -> LanguageModel:
        return LanguageModel({**self.models, **models}, self.bundle, self.tokenizer_path)

    @property
    def model(self) -> Model:
        return next(iter(self.models.values()))

    @property
    def path(self) -> str:
        return self.model.path

    @property
    def embedders(self) -> dict[str, Model]:
        """By role, those that the decoder is fed from."""
        return {role: model for role in self.decoder.decode.tokens if (model := self._in_role(role))}

    def _in_role(self, role: str) -> Model | None:
        return next((model for section, model in self.models.items() if section.role == role), None)

    def is_decoder_or_embedder(self, section: Section) -> bool:
        return section.role.endswith(EMBEDDER) or (self.models[section] is self.model and section.role in _DECODERS)

    def runs_on_text(self, section: Section) -> bool:
        """Whether the logits of a text say anything about this model."""
        model = self.models[section]
        return not self.fault and model in (self.model, self._in_role(_AUXILIARY), *self.embedders.values())

    @property
    def fault(self) -> str | None:
        """Why qtool cannot run it on text, if it cannot."""
        return self._recognized if isinstance(self._recognized, str) else None

    @property
    def decoder(self) -> Decoder:
        if isinstance(self._recognized, str):
            remedy = "Without text, `quantize` still rounds its weights. To calibrate, export it with litert-torch."
            raise FileError(self.path, f"qtool cannot run this model on text: {self._recognized}", remedy)
        return self._recognized

    @cached_property
    def _recognized(self) -> Decoder | str:
        try:
            decoder = recognize(self.model, self._state_layout(), self._in_role(_AUXILIARY))
        except Unrecognized as fault:
            return str(fault)
        for role, port in decoder.decode.tokens.items():
            if role != IDS and not self._in_role(role):
                return f"its input {port.name} takes embeddings, and only its bundle has the {role}"
        return decoder

    def _state_layout(self) -> StateLayout:
        if not self.bundle:
            return StateLayout()
        metadata = self._executor_metadata().llm_executor_metadata
        pairs = {each.decode_input_name: each.decode_output_name for each in metadata.state_buffers}
        pairs |= {each.prefill_input_name: each.prefill_output_name for each in metadata.state_buffers}
        return StateLayout(pairs, metadata.attention_mask_settings.sliding_window_size)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_path is not None:
            return self._agreeing_with_bundle(read_tokenizer(self.tokenizer_path))
        if self._bundled_tokenizer:
            return self._bundled_tokenizer
        raise UsageError(f"{self.path} holds no tokenizer. Add --tokenizer FILE: tokenizer.json or tokenizer.model.")

    def _agreeing_with_bundle(self, given: Tokenizer) -> Tokenizer:
        """An application uses the bundle's own, so figures on other ids would say nothing about it."""
        own = self._bundled_tokenizer or given
        for token in range(min(own.size, given.size) if own is not given else 0):
            if (ours := own.piece_of(token)) != (theirs := given.piece_of(token)):
                cause = f"its token {token} is {theirs!r}, and that of the tokenizer in {self.path} is {ours!r}"
                raise FileError(given.path, cause, "Leave out --tokenizer, or give the one that belongs to this model.")
        return given

    def reads_text_as(self, other: LanguageModel) -> bool:
        """Whether an application gives both the same ids for every text. A bare model has no say in that."""

        def reading(lm: LanguageModel) -> tuple[bytes | None, int | None]:
            tokenizer = lm._bundled_tokenizer
            return tokenizer and tokenizer.definition, lm._bundled_start()

        return not (self.bundle and other.bundle) or reading(self) == reading(other)

    @cached_property
    def _bundled_tokenizer(self) -> Tokenizer | None:
        return bundled_tokenizer(self.bundle) if self.bundle else None

    def _require_whole_sections(self) -> None:
        """A run without text reads none of these, and would hand their damage on."""
        self._llm_metadata()
        self._executor_metadata()
        _ = self._bundled_tokenizer

    def passages(self, sources: Sequence[Path], tokens: int) -> Array:
        """About so many tokens of this text, as [passages, length]."""
        decoder, length = self.decoder, self.decoder.passage_length
        passages = cut_passages(read_text(sources, self._template), self.tokenizer, max(tokens // length, 1), length)
        if (found := passages.shape[1]) < (fewest := min(max(2 * decoder.chunk, 8), length)):
            raise FileError(
                sources[0], f"the text has {found} tokens, and this model needs {fewest}", "Give more text."
            )
        if (highest := passages.max()) >= decoder.vocabulary:
            cause = f"the tokenizer gives token {highest}, but the model knows only {decoder.vocabulary}"
            raise FileError(self.tokenizer.path, cause, "Give --tokenizer the one that belongs to this model.")
        return self.with_start_tokens(passages[:, : found - found % decoder.chunk])

    def as_used(self, passages: Array) -> Array:
        """Some of them in the bundle's chat template, if it has one."""
        if not self._template:
            return passages
        start = self.tokenizer.start if self._bundled_start() is None else self._bundled_start()
        chats = with_some_as_chats(passages, self._template, self.tokenizer, start)
        return chats if 0 <= chats.min() <= chats.max() < self.decoder.vocabulary else passages

    @cached_property
    def _template(self) -> Template | None:
        return template_of(self._llm_metadata(), self.tokenizer) if self.bundle else None

    def with_start_tokens(self, passages: Array) -> Array:
        """Puts the start token in place of the first one.

        A model whose tokenizer adds it never saw a text without. If only the bundle asks for it, applications differ,
        so every other passage gets it.
        """
        started = np.array(passages, np.int32)
        always, sometimes = self.tokenizer.start, self._bundled_start()
        for rows, token in ((slice(None), always), (slice(1 if always is None else 0, None, 2), sometimes)):
            if token is not None and 0 <= token < self.decoder.vocabulary:
                started[rows, 0] = token
        return started

    def _bundled_start(self) -> int | None:
        if not self.bundle:
            return None
        token = self._llm_metadata().start_token
        if token.token_ids.ids:
            return int(token.token_ids.ids[0])
        return self.tokenizer.id_of(token.token_str) if token.token_str else None

    def _llm_metadata(self) -> Any:
        with needs_extra("A bundle's metadata"):
            from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata
        return self._parsed("LlmMetadataProto", LlmMetadata())

    def _executor_metadata(self) -> Any:
        with needs_extra("A bundle's metadata"):
            from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata
        return self._parsed("ExecutorMetadataProto", ExecutorMetadata())

    def _parsed(self, kind: str, message: Any) -> Any:
        """`message`, filled from the bundle's section of this kind if it has one."""
        assert self.bundle is not None
        for section in self.bundle.find(kind)[:1]:
            try:
                message.ParseFromString(self.bundle.content(section))
            except Exception:  # protobuf is the builder's dependency, so its kinds of error are not named here
                raise FileError(self.path, f"the bundle is damaged: its {kind} cannot be read", EXPORT_AGAIN) from None
        return message
