import pytest

from worker.cache.geometry import Footprint, Geometry
from worker.cache.pages import Pages
from worker.cache.store import Store


def test_a_pool_starts_small_and_grows_to_its_cap():
    pages = Pages(1000, min_growth=10)
    assert pages.take(3) == [1, 2, 3]
    assert pages.capacity == 11
    pages.take(997)
    assert pages.capacity == 1001


def test_a_pool_that_would_grow_too_large_to_copy_jumps_to_its_cap():
    pages, capacities = Pages(1000, min_growth=10, copyable=44), set()
    for _ in range(1000):
        pages.take(1)
        capacities.add(pages.capacity)
    assert sorted(capacities) == [11, 22, 44, 1001]


def test_a_pool_seldom_grows_on_its_way_to_8_gb():
    geometry = Geometry.fit(Footprint(1 << 16, 0, 0), 1 << 17, 8 << 30, 0)
    pool, capacities = Store(geometry).pages, set()
    while pool.available:
        pool.take(1)
        capacities.add(pool.capacity)
    assert len(capacities) <= 9


@pytest.mark.parametrize("name", ["pages", "window_pages"])
def test_each_pool_of_a_store_is_copied_only_while_its_tokens_fit_in_scratch_memory(name):
    geometry = Geometry.fit(Footprint(1 << 17, 1 << 17, 1024), 1 << 16, 1 << 32, 0)
    pool, capacities = getattr(Store(geometry, copyable=2000), name), set()
    while pool.available:
        pool.take(1)
        capacities.add(pool.capacity)
    *_, last_copied, cap = sorted(capacities)
    assert last_copied * geometry.page_size == 1088  # The next doubling would pass 2,000.
    assert cap == pool.total + 1


def test_a_sequence_grows_in_one_run_past_an_earlier_gap():
    pages = Pages(100)
    gap, own = pages.take(4), pages.take(4)
    pages.release(gap)
    assert pages.take(2, after=own[-1]) == [9, 10]
    assert pages.take(4) == gap


def test_a_page_computed_twice_is_kept_once():
    pages = Pages(10)
    first, second = pages.take(2)
    pages.publish(first, b"x")
    pages.release([first])
    pages.publish(second, b"x")
    pages.release([second])
    assert (pages.find([b"x"]), pages.cached) == ([second], 1)


@pytest.mark.parametrize("cap", [1 << 20, 1 << 27, 1 << 33])
@pytest.mark.parametrize(
    "footprint", [Footprint(147_456), Footprint(512), Footprint(20_480, 118_784, 1024)]
)
def test_pools_stay_within_their_cap_and_hold_their_context(footprint, cap):
    geometry = Geometry.fit(footprint, 40_960, cap, 0)
    if geometry.pages < 1:
        assert geometry.context == 0
        return
    pages = (geometry.pages + 1) * footprint.full + (geometry.window_pages + 1) * footprint.sliding
    assert pages * 16 <= cap
    assert geometry.context == min(40_960, geometry.pages * 16)
