"""FILTER is compared on equal terms: it has the expert rows that its rivals have, and its published form has none."""

import pytest
import torch
from toy_tasks import finish, tiny, tiny_plan

from copt.core.draws import Draws
from copt.core.steps import Context
from copt.local import trainer_for


def expert_rows_in_a_batch(name):
    agent = finish(trainer_for(tiny_plan([tiny(name)], env_steps=40))).learner
    pool = torch.rand(1, 10_000, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return agent.method.draw(Context(agent.nets, agent.replay, Draws(pool), agent.clock), 1).expert.sum().item()


@pytest.mark.parametrize("rival", ["dac", "sqil"])
def test_its_critic_sees_as_many_expert_rows_as_a_rivals(rival):
    assert expert_rows_in_a_batch("filter") == expert_rows_in_a_batch(rival) > 0


def test_the_published_form_learns_from_its_own_rows_alone():
    assert expert_rows_in_a_batch("filter-paper") == 0
