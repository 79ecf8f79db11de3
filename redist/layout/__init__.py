"""Who holds what: meshes, layouts, and the tables of tiles that they lower to."""

from redist.layout.layout import (
    Layout,
    block_count,
    block_indices,
    blocks_of,
    copy_axes,
    cut_of,
    is_all_even,
    is_dynamic,
    is_even,
    largest_tile,
    special_cuts,
    tensor_map_text,
    term_count,
    with_mesh,
    with_shape,
)
from redist.layout.mesh import (
    Mesh,
    digits_of,
    has_default_ranks,
    position_of,
    rank_array,
    rank_order,
    regrouped,
)
