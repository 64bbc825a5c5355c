from cache.labelling import number_items


def test_a_group_has_one_number_in_every_store():
    first = number_items(["a", "b", "c"], ["x", "x", "y"], ["film 1", "film 2", None])
    second = number_items(["d", "e"], ["x", "y"], ["film 2", None])
    assert set(first.groups) & set(second.groups) == {first.groups[1]} == {second.groups[0]}
