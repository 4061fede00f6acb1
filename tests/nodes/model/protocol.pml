/* The protocol of hybrid_ep/_two_hops.py, for spin. tests/nodes/test_model.py runs it.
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
    dispatch_first_done, dispatch_opening_notes, dispatch_later_done, dispatch_round,
    dispatch_closing_notes, dispatch_ready,
    combine_done, combine_opening_notes, combine_ready, combine_earlier_round, combine_last_round,
    combine_closing_notes,
    plan_first_done, plan_opening_notes, plan_first_ready, plan_letters, plan_closing_notes,
    plan_second_done, plan_second_ready
}

#include "memory.pml"
#include "steps.pml"

inline vouch(name) {
    sign(CLOSING); start_notes(CLOSING)
    finish_notes(name, CLOSING); compare(CLOSING)
}

inline dispatch() {
    sign(OPENING); start_notes(OPENING)
    wait_done(dispatch_first_done)
    stage(0)
    finish_notes(dispatch_opening_notes, OPENING); compare(OPENING)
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
        :: c + 1 == rounds -> vouch(dispatch_closing_notes)
        :: else
        fi
        ready(dispatch_ready, c)
        pull(c)
        done()
    }
}

inline combine() {
    sign(OPENING); start_notes(OPENING)
    for (c : 0 .. rounds - 1) {
        wait_done(combine_done)
        push(c)
        if
        :: c == 0 -> finish_notes(combine_opening_notes, OPENING); compare(OPENING)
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
            vouch(combine_closing_notes)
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
    sign(OPENING); start_notes(OPENING)
    wait_done(plan_first_done)
    finish_notes(plan_opening_notes, OPENING); compare(OPENING)
    ready(plan_first_ready, 0); done()
    split(); start_letters()
    finish_letters(plan_letters)
    vouch(plan_closing_notes)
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
