# The three kernels for Cython: `from shardwright.kernels.native cimport simulate`.
#
# Arrays are C-contiguous, and the caller owns them. Each function returns 0, or -1 if an input
# breaks a rule; `error` is NULL, or ERROR_SIZE bytes that then receive the reason. They keep no
# state and need no GIL. The functions of shardwright.kernels with the same names give the rules.

from libc.stdint cimport int32_t, int64_t

cdef enum:
    ERROR_SIZE = 512
    DEFAULT_WORK_CAP = -1

cdef int simulate(
    size_t tasks,
    const double *duration,  # [tasks]
    const int32_t *resource,  # [tasks]
    size_t edges,
    const int32_t *edge_src,  # [edges]
    const int32_t *edge_dst,  # [edges]
    double *start,  # out: [tasks]
    double *finish,  # out: [tasks]
    double *makespan,  # out
    char *error,
) noexcept nogil

cdef int solve_chain(
    size_t layers,
    size_t choices,
    const double *node_cost,  # [layers, choices]
    const double *edge_cost,  # [layers - 1, choices, choices]
    int32_t *choice,  # out: [layers]
    double *cost,  # out
    char *error,
) noexcept nogil

# The branches' n layers lie one after another. Give a branch with fewer choices costs of inf.
cdef int schedule_branches(
    size_t branches,
    const int32_t *layers,  # [branches], adding up to n
    size_t choices,
    const double *step_cost,  # [n, choices, choices]
    const int32_t *width,  # [n, choices]
    const double *exit_cost,  # [branches, choices], or NULL
    int32_t gpus,
    int64_t work_cap,
    int32_t *choice,  # out: [n]
    double *start,  # out: [n]
    double *makespan,  # out
    int *optimal,  # out
    char *error,
) noexcept nogil
