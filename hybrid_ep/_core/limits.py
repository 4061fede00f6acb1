"""The largest sizes that the tables and kernels can hold. docs/interface.md lists them."""

MAX_LOCAL_RANKS = 128  # a set of a node's ranks is 128 bits
MAX_NODES = 128  # and so is a set of nodes
MAX_EXPERTS = 8192  # spare slots included; a counter for each fits in any GPU's shared memory
MAX_TOP_K = 1024  # one thread reads all of a token's routes
MAX_TOKENS = 2**24  # a record has 24 bits for a token's index
MAX_ROW_BYTES = 2**24

# Rows, routes and elements of the routing are indexed with 32 bits. Padding adds less than
# MAX_EXPERTS * MAX_PAD_MULTIPLE rows, which keeps a rank's total well under 2**31.
MAX_ROUTES = 2**30  # ranks * tokens * top_k: every route of the group may end on one rank
MAX_ROUTING_ELEMENTS = 2**30
MAX_PAD_MULTIPLE = 2**14
MAX_CAPACITY = 2**29  # a static plan lists its unused rows behind its routes
MAX_SCALES = 2**17  # for a token; a signature has 18 bits for them
MAX_MIN_REPLICA_ROWS = 2**23  # a signature has 24 bits for it; more makes no replicas
MAX_LISTED_EXPERTS = 256  # whose addresses fit a launch's parameters; more take more launches

# Address space reserved for each rank's window.
WINDOW_STRIDE = 2**36
# The start of a window that holds the barrier's words and the statistics, on either back end.
HEADER_BYTES = 81920
