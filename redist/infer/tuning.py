"""The search's tuned numbers. They decide which plan is found and how soon, never whether it is right."""

# Work is counted in proposals, never in seconds, which would let ranks arrive at different plans.
WORK_LIMIT = 5_500  # about a tenth of a second; 99% of the benchmark's searches end sooner by default
WORK_WITHOUT_EXCHANGE = 2  # times the limit: such plans have more steps, so they lie deeper
WORK_WHEN_EXHAUSTIVE = 40  # times the limit: only a search that ends can promise the cheapest plan
# Pricing a step rank by rank takes as long as this many proposals, and one more for so many table rows.
PRICING_WORK, DEVICES_PER_WORK, INTERVALS_PER_WORK = 80, 8, 100
QUICK_PRICING = 8  # a pairwise estimate or a user's cost function is taken to be this many times quicker

EXHAUSTIVE_DEVICES = 8  # at most three sub-axes, so that every move of each can be tried
FEW_SUB_AXES = 4  # up to here, there is time to try one by one the sub-axes that straddle domains
PAIRWISE_DEVICES = 128  # a table of all pairs of ranks grows as the square of this

# Where a closed form is inexact, this share of it serves as a lower bound. At 1, good plans are pruned.
INEXACT_SHARE = 0.6
# These three only order the search: they raise a lower bound to an estimate, in shares of its wire time.
INEXACT_MARGIN = 0.3  # without closed forms, plans lie well above the bound
FURTHER_STEP = 0.5  # each step after the first moves some of the data again
FURTHER_MINDSPORE_STEP = 1.5  # one dimension at a time, tiles often grow between steps
COST_FUNCTION_SHARE = 0.5  # a user's units are scaled low, as overestimates would put off good states

LONG_STEP = 2  # in latencies: a shorter step is mostly start-up, which more senders cannot shorten

# At equal cost the least sum of these wins: fewer steps, and named collectives over listed messages.
TIE_RENAMING, TIE_STEP, TIE_UNPRICED_RELOCATE, TIE_EXCHANGE, TIE_SHARED_EXCHANGE = 1, 4, 5, 6, 12
