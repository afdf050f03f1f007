"""Predicting the next character of a text."""

from pathlib import Path
from typing import Annotated, Literal, Self

import jax
import numpy as np
import pydantic
from jax import Array

from adagrad_jax._trees import PyTree
from adagrad_jax.lab.datasets import load_text
from adagrad_jax.lab.files import InputError, require
from adagrad_jax.lab.models import Transformer
from adagrad_jax.lab.problems.base import Maker, Problem, digest
from adagrad_jax.lab.schema import Table

_MEASURED_TOKENS = 2**15


class Characters(Table):
    """The cross-entropy, in nats a character, of `models.Transformer` on a text.

    The text is cut into windows, which are the rows of a batch, and its last tenth is held out.
    `loss` and `validation_loss` are each measured on about 32,000 characters from all over their
    part.

    Attributes:
        file: Any text file; by default Tiny Shakespeare.
        layers: The number of blocks.
        width: The length of a character's vector, a multiple of `heads`.
        heads: The attention heads in a block.
        context: The characters in a window.
    """

    kind: Literal["characters"] = "characters"
    file: str | None = None
    layers: Annotated[int, pydantic.Field(ge=1, le=96)] = 2
    width: Annotated[int, pydantic.Field(ge=1, le=2**14)] = 64
    heads: Annotated[int, pydantic.Field(ge=1)] = 4
    context: Annotated[int, pydantic.Field(ge=1, le=2**14)] = 64

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"`width` is {self.width}; choose a multiple of {self.heads} `heads`.")
        return self

    def prepare(self, folder: Path | None = None) -> Maker:
        """Reads or downloads the text; the seed then draws the starting weights."""
        path = self.file and require(folder or Path(), self.file)
        text = load_text(path or None, folder)
        if len(text.validation) <= self.context:
            raise InputError(
                f"{path or 'Tiny Shakespeare'}: its last tenth has {len(text.validation)} "
                f"characters, and a `context` of {self.context} needs more. Choose a shorter one."
            )
        model = Transformer(len(text.alphabet), self.layers, self.width, self.heads, self.context)
        training, validation = self._windows(text.training), self._windows(text.validation)
        data, sample, held_out = jax.device_put(
            (training, self._spread(training), self._spread(validation))
        )
        checksum, init = digest(text.training, text.validation), jax.jit(model.init)

        def loss(params: PyTree, batch: tuple[Array]) -> Array:
            return model.loss(params, batch[0])

        def metrics(params: PyTree) -> dict[str, Array]:
            return {"validation_loss": model.loss(params, held_out)}

        def make(seed: int) -> Problem:
            x0 = init(jax.random.key(seed), training[:1, :-1])["params"]
            return Problem(loss, x0, (data,), metrics=metrics, sample=(sample,), digest=checksum)

        return make

    def _windows(self, tokens: np.ndarray) -> np.ndarray:
        """Rows that overlap by one token, so that each is predicted once."""
        return np.lib.stride_tricks.sliding_window_view(tokens, self.context + 1)[:: self.context]

    def _spread(self, windows: np.ndarray) -> np.ndarray:
        count = min(len(windows), _MEASURED_TOKENS // self.context)
        return windows[np.linspace(0, len(windows) - 1, count).astype(int)]
