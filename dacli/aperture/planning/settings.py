"""The goal and the budget of a tracking plan."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dacli.settings import Settings

Goal = Literal["mean", "minimum", "proof"]


class PlanSettings(Settings):
    """The goal of the tracking and its budget."""

    budget: float | None = Field(None, gt=0, le=1)
    """The total tracking budget, as a fraction of the full scan's particle-turns; 1 tracks the full scan.
    If omitted, tracking goes on until the result is accurate to about 1% or one amplitude step."""
    goal: Goal = "mean"
    """`mean`: every seed's DA. `minimum`: the lowest ray of each working point. `proof`: whether every
    ray is at or above `above`."""
    above: float | None = Field(None, gt=0)
    """The required DA, in the unit of the amplitudes."""
    job_width: float | None = Field(None, gt=0)
    """Plan jobs that each cover an amplitude range of this width, instead of single particles."""

    @property
    def budget_fraction(self) -> float:
        """The budget; infinite if there is none."""
        return self.budget or float("inf")

    @model_validator(mode="after")
    def _check_proof_level(self) -> Self:
        if self.goal == "proof" and self.above is None:
            raise ValueError("goal `proof` requires `above`, the DA to prove, as in --above 10")
        return self
