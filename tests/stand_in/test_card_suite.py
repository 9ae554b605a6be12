"""The tests that are meant for a real card also run here, so that a turn on one never finds them broken."""

import pytest

import wmrt
from tests.kernels.cases import CASES, compare
from tests.models import tiny_bundle
from tests.runtime import test_gpu
from wmrt.kernels.driver import Driver

test_costs = test_gpu.test_costs_are_the_plain_models
test_rounds = test_gpu.test_each_round_is_the_cpus
test_threads = test_gpu.test_one_graph_serves_every_seed_and_goal_from_any_thread
test_prior = test_gpu.test_a_search_of_the_action_prior_is_the_cpus
test_default = test_gpu.test_the_default_is_the_first_backend_that_serves_the_card
test_adam = test_gpu.test_adam_and_the_controller_run_on_the_gpu


@pytest.fixture
def planner():
    return wmrt.Planner(tiny_bundle(proposal=True))


def test_arguments_reach_the_kernels_through_the_real_bindings():
    compare(Driver(), CASES[1])
