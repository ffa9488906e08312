"""What runs a model that is being scored: Octavo's kernels or, if its format has one, that format's own engine."""

from torch import Tensor

from octavo.formats.catalogue import FORMATS
from octavo.formats.format import Engine
from octavo.models.model import Model
from octavo.models.walker import Batch, Extras, Visit, Walker


class _EngineWalker(Walker):
    """The engine runs the whole file at once, so no block is visited."""

    def __init__(self, model: Model, engine: Engine) -> None:
        super().__init__(model)
        self._run = engine.open(model.source)

    def walk(self, samples: Batch, visit: Visit, extras: Extras | None = None) -> Tensor:
        return self._run(self.text_inputs(samples) | dict(extras or {})).to(self.model.device)


def _engine(model: Model) -> Engine | None:
    return FORMATS[model.format].engine if model.format else None


def walker_for(model: Model) -> Walker:
    return _EngineWalker(model, engine) if (engine := _engine(model)) else Walker(model)


def engine_name(model: Model) -> str | None:
    """With its version. None if Octavo's kernels run the model."""
    return f"{engine.title} {engine.version()}" if (engine := _engine(model)) else None
