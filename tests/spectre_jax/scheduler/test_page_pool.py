from spectre_jax.core.request import PagedSequence
from spectre_jax.scheduler.page_pool import PagePool


def computed(pool, tokens):
    sequence = PagedSequence(list(tokens))
    pool.reuse_prefix(sequence)
    reused = sequence.computed
    assert pool.reserve(sequence, len(sequence.tokens))
    sequence.computed = len(sequence.tokens)
    pool.publish(sequence, sequence.computed)
    return sequence, reused


def test_only_whole_pages_with_the_same_history_are_shared():
    pool = PagePool(32, 4)
    first, _ = computed(pool, range(10))
    second, reused = computed(pool, [*range(9), 99])
    assert (reused, second.pages[:2]) == (8, first.pages[:2])
    assert second.pages[2] != first.pages[2]
    assert computed(pool, range(8))[1] == 4  # The last token has to be computed.
    assert computed(pool, [99, *range(1, 10)])[1] == 0


def test_cached_prefix_counts_as_free_and_is_evicted_from_its_end():
    pool = PagePool(4, 4)
    pool.release(computed(pool, range(12))[0])
    assert pool.free_pages == 4
    pool.release(computed(pool, range(50, 55))[0])
    assert computed(pool, range(13))[1] == 8


def test_failed_reservation_takes_nothing():
    pool, sequence = PagePool(2, 4), PagedSequence([1])
    assert not pool.reserve(sequence, 9)
    assert (pool.free_pages, sequence.pages) == (2, [])


def test_rollback_stays_in_a_private_page_but_leaves_a_shared_one():
    pool = PagePool(8, 4)
    sequence, _ = computed(pool, range(11))
    pages = list(sequence.pages)
    pool.roll_back(sequence, 9)
    assert (sequence.computed, sequence.pages) == (9, pages)
    pool.roll_back(sequence, 6)
    assert (sequence.computed, sequence.pages) == (4, pages[:1])
