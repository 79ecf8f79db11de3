"""Mappings between Hugging Face's, vLLM's and Megatron-Core's tensors, from a file for each architecture."""

from redist.model.recipes.cuts import Place
from redist.model.recipes.frameworks import is_no_weight
from redist.model.recipes.ranks import Party, assembled, recipe_model
from redist.model.recipes.recipes import Recipe, cuts_by_place, recipe, recipe_digest
from redist.model.recipes.usual import RankFiles, rank_files
