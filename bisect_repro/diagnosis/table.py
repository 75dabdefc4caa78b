"""Finds the module of each cause."""

from functools import cache
from importlib import import_module
from types import ModuleType

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.rule import Rule


@cache
def _module_of(cause: Cause) -> ModuleType:
    return import_module(f"bisect_repro.diagnosis.causes.{cause.replace('-', '_')}")


def info_of(cause: Cause) -> CauseInfo:
    info: CauseInfo = _module_of(cause).INFO
    return info


def all_rules() -> list[Rule]:
    return [rule for cause in Cause for rule in _module_of(cause).RULES]
