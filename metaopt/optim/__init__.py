"""The optimizers that torch lacks, and schedules by name. They work with or without `compose`."""

from metaopt.optim.adafactor import Adafactor
from metaopt.optim.adam import Adam, AdamW
from metaopt.optim.lamb import Lamb
from metaopt.optim.lars import Lars
from metaopt.optim.lion import Lion
from metaopt.optim.needs import declare as _declare
from metaopt.optim.rmsprop import RMSpropTF
from metaopt.optim.schedule import Schedule
from metaopt.optim.sgdw import SGDW

__all__ = ["SGDW", "Adafactor", "Adam", "AdamW", "Lamb", "Lars", "Lion", "RMSpropTF", "Schedule"]

for _class in (Adam, AdamW, Lion, RMSpropTF, SGDW):
    _declare(_class, "elementwise")
for _whole in (Adafactor, Lamb, Lars):
    _declare(_whole, "per_tensor")
