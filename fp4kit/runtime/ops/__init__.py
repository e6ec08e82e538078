"""The pieces of a layer. Each has a plain torch reference beside the launch of its kernels."""

from .attention import Attend
from .experts import AddExperts, Shared, Stack
from .flow import Flow, Op
from .head import Head
from .latent import AttendLatent
from .projections import AddProjection, Linear, Multiply, Project
from .recurrent import Recur
from .stream import AddModule, Embed, GateLayerInput

__all__ = [
    "AddExperts",
    "AddModule",
    "AddProjection",
    "Attend",
    "AttendLatent",
    "Embed",
    "Flow",
    "GateLayerInput",
    "Head",
    "Linear",
    "Multiply",
    "Op",
    "Project",
    "Recur",
    "Shared",
    "Stack",
]
