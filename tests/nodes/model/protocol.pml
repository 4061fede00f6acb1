/* The protocol of hybrid_ep/_protocol/internode.py, for spin. tests/nodes/test_model.py runs it.
 *
 * Covered: NODES nodes of NODE_SIZE ranks, which all make the same sequence of plans, dispatches
 * and combines. The sequence is arbitrary and of any length, endless included. Each dispatch and
 * combine has its own number of rounds, from 1 to MAX_ROUNDS. However the ranks interleave, and
 * whenever and in whatever order the transfers run, there is no
 *
 *   overwrite    a write to data that is unread or that a transfer is using, or to a window that
 *                holds any such data of another operation;
 *   stale_read   a read that finds anything but what was written for it, in its own round of its
 *                own operation;
 *   leak         a rank that ends an operation with data still to read, in its slots or elsewhere,
 *                or an area that is not free of an operation once every rank has ended it;
 *   deadlock     a rank that never ends an operation, whether or not another follows.
 *
 * Not covered: failures, timeouts, mismatched operations, offsets within an area, and fences
 * (memory is sequentially consistent here).
 *
 * -DREDUCED interleaves only the ranks of node 0, and runs the others as early as they can go. That
 * loses no violation. Only ranks of one node share memory, and all nodes are alike, so what can go
 * wrong in any can go wrong in node 0. It sees the other nodes only by waiting for their starts,
 * and an earlier start takes none of its interleavings away.
 *
 * steps.pml has the steps, and memory.pml the checks. The first argument of a wait is its name, and
 * -DWITHOUT=name takes that wait out. To see what then goes wrong, in a copy of this directory:
 *
 *   spin -DREDUCED -DWITHOUT=combine_done -a protocol.pml
 *   gcc -DSAFETY -DNOREDUCE -o pan pan.c && ./pan -m1000000
 *   spin -DREDUCED -DWITHOUT=combine_done -t -p protocol.pml
 */

#ifndef NODES
#define NODES 2 /* 2 or 3 */
#endif
#ifndef NODE_SIZE
#define NODE_SIZE 2 /* 1 to 3 */
#endif
#ifndef MAX_ROUNDS
#define MAX_ROUNDS 5 /* at most 5 */
#endif
#ifndef WITHOUT
#define WITHOUT 0
#endif

mtype:waits = {
    dispatch_first_done, dispatch_opening_handshake, dispatch_later_done, dispatch_round,
    dispatch_closing_handshake, dispatch_ready,
    combine_done, combine_opening_handshake, combine_ready, combine_earlier_round,
    combine_last_round, combine_closing_handshake,
    plan_first_done, plan_opening_handshake, plan_first_ready, plan_metadata,
    plan_closing_handshake, plan_second_done, plan_second_ready
}

#include "memory.pml"
#include "steps.pml"

inline acknowledge(name) {
    write_handshake(CLOSING); start_handshake(CLOSING)
    finish_handshake(name, CLOSING); check_handshake(CLOSING)
}

inline dispatch() {
    write_handshake(OPENING); start_handshake(OPENING)
    wait_done(dispatch_first_done)
    stage(0)
    finish_handshake(dispatch_opening_handshake, OPENING); check_handshake(OPENING)
    start_dispatch(0)
    for (c : 0 .. rounds - 1) {
        if
        :: c > 0 -> wait_done(dispatch_later_done)
        :: else
        fi
        if
        :: c + 1 < rounds -> stage(c + 1); start_dispatch(c + 1)
        :: else
        fi
        finish_dispatch(dispatch_round, c)
        if
        :: c + 1 == rounds -> acknowledge(dispatch_closing_handshake)
        :: else
        fi
        ready(dispatch_ready, c)
        pull(c)
        done()
    }
}

inline combine() {
    write_handshake(OPENING); start_handshake(OPENING)
    for (c : 0 .. rounds - 1) {
        wait_done(combine_done)
        push(c)
        if
        :: c == 0 -> finish_handshake(combine_opening_handshake, OPENING); check_handshake(OPENING)
        :: else
        fi
        ready(combine_ready, c)
        sum_slots(c)
        start_combine(c)
        if
        :: c > 0 -> finish_combine(combine_earlier_round, c - 1); sum_nodes(c - 1)
        :: else
        fi
        if
        :: c + 1 == rounds ->
            finish_combine(combine_last_round, c)
            acknowledge(combine_closing_handshake)
            sum_nodes(c)
        :: else
        fi
        done()
    }
}

/* Both `wait_done`s and the first `ready` guard only the signatures in the mailboxes. A write over
 * an unread signature counts as an overwrite even if, as at the second `ready`, the two are equal.
 */
inline plan() {
    write_handshake(OPENING); start_handshake(OPENING)
    wait_done(plan_first_done)
    finish_handshake(plan_opening_handshake, OPENING); check_handshake(OPENING)
    ready(plan_first_ready, 0); done()
    split(); start_metadata()
    finish_metadata(plan_metadata)
    acknowledge(plan_closing_handshake)
    wait_done(plan_second_done)
    join()
    ready(plan_second_ready, 1)
    count_and_fill()
    done()
}

active [RANKS] proctype rank() {
    mtype:kinds kind
    byte rounds, c

#ifdef REDUCED
    set_priority(me, (me < NODE_SIZE -> 1 : 1 + me))
#endif
    do
    :: begin_operation()
        if
        :: kind == DISPATCH -> dispatch()
        :: kind == COMBINE -> combine()
        :: kind == PLAN -> plan()
        :: kind == STOP -> break
        fi
        end_operation()
    od
}
