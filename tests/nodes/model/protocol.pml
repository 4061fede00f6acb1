/* The protocol between nodes, for spin. It runs the very lists of hybrid_ep/_core/steps.py, which
 * tests/nodes/test_model.py writes to the file `programs`.
 *
 * Covered: NODES nodes of NODE_SIZE ranks, which all make the same sequence of plans, dispatches,
 * combines and moves of replicas. The sequence is arbitrary and of any length, endless included,
 * and each operation has its own number of rounds. The transfers are sends and receives, or with
 * -DONE_SIDED puts. However the ranks interleave, and whenever and in whatever order the transfers
 * run, there is no
 *
 *   overwrite    a write to data or an arrival that is unread, to data that a transfer is using, or
 *                to a window that holds any such data of another operation;
 *   stale_read   a read that finds anything but what was written for it, in its own round of its
 *                own operation;
 *   unconfirmed  a send that starts before the operations have been compared, or a result that is
 *                accepted before every forwarder that received it has checked its acknowledgement;
 *   leak         a rank that ends an operation with data still to read, in its slots or elsewhere,
 *                or an area that is not free of an operation once every rank has ended it;
 *   deadlock     a rank that never ends an operation, whether or not another follows.
 *
 * Not covered: what follows a failure, timeouts, mismatched operations, offsets within an area, and
 * fences (memory is sequentially consistent here). A mover is one thread here; mover.pml has its
 * blocks. A step may join a wait, accesses and a signal, in that order.
 *
 * -DREDUCED interleaves only rank 0 and its puts, and runs all else as early as it can go. That
 * loses no violation. One needs two events that no wait orders, and shows when one of them is held
 * back while the other runs. All ranks are alike, so the one held back can be rank 0's.
 *
 * steps.pml has the actions, network.pml the transfers, and memory.pml the checks. After a
 * violation, `./pan -r` in the test's directory replays it.
 */

#ifndef NODES
#define NODES 2 /* 2 or 3 */
#endif
#ifndef NODE_SIZE
#define NODE_SIZE 2 /* 1 to 3, and 6 ranks at most */
#endif
#ifndef ONE_SIDED
#define ONE_SIDED 0
#endif

#define RANKS (NODES * NODE_SIZE)
#define CHUNKS 1

mtype:actions = {
    MEET, SEND_HANDSHAKE, CHECK_HANDSHAKE, CLOSE, START, FINISH, STAGE, PULL, PUSH_AND_SUM,
    SUM_NODES, SPLIT_ROUTES, JOIN_ROUTES, COMPLETE_PLAN, REPLICATE,
    PLAN, DISPATCH, COMBINE, FETCH, RETURN, STOP, END
}

/* What a step can go without: its wait for the node, the rail or a chunk, or its whole handshake.
 * The rules are taken from all steps at once.
 */
mtype:names = {
    node_wait, rail_wait, chunk_wait, whole_handshake,
    second_arrival_slot, second_out_slot, second_in_slot, second_handshake_signal,
    second_data_signal
}

/* A step is four bytes. A program has its kind as step 0, and END after its last. Program 0 is that
 * of a rank between two operations.
 */
#define MOST_PROGRAMS 24
#define MOST_STEPS 64
hidden byte table[MOST_PROGRAMS * MOST_STEPS * 4]
hidden byte programs /* the last one's number */
byte chosen[2]       /* the program of each operation */

#define FIELD(number, field) table[(program * MOST_STEPS + number) * 4 + field]
#define KIND FIELD(0, 0)
#define IS(action) (FIELD(step, 0) == action)
#define ROUND FIELD(step, 1)
#define MEETS FIELD(step, 2)
#define WITHOUT FIELD(step, 3)

#include "barrier.pml"
#include "memory.pml"
#include "network.pml"
#include "steps.pml"

proctype rank(byte me) {
    byte program, step
    bit parity       /* of the count of handshakes */
    bit has_checked  /* the latest handshake */
    byte frees       /* that handshake's round */
    byte unfinished  /* rounds */
    byte forwarders  /* of this operation's result, in this node */

    do
    :: atomic { program == 0 -> begin_operation() }
    :: KIND == STOP -> break
    :: d_step { IS(MEET); arrive(node_wait) }
        d_step { await_arrivals(node_wait); step++ }
    :: d_step { IS(SEND_HANDSHAKE) && !MEETS; write_handshake(); send_handshake(); step++ }
    :: d_step { IS(SEND_HANDSHAKE) && MEETS; write_handshake(); arrive(node_wait) }
        d_step { await_arrivals(node_wait); send_handshake(); step++ }
    :: d_step {
            (IS(CHECK_HANDSHAKE) || IS(CLOSE)) && !MEETS && HANDSHAKES_HAVE_COME
            check_handshake(); step++
        }
    :: d_step {
            (IS(CHECK_HANDSHAKE) || IS(CLOSE)) && MEETS && HANDSHAKES_HAVE_COME
            check_handshake(); arrive(node_wait)
        }
        d_step { await_arrivals(node_wait); step++ }
    :: d_step { IS(START); start_round(); step++ }
    :: d_step { IS(FINISH) && ROUND_HAS_COME; finish_round(); step++ }
    :: d_step { IS(STAGE); stage(); step++ }
    :: d_step { IS(PULL); pull(); step++ }
    :: d_step { IS(PUSH_AND_SUM); push() }
        d_step { sum_slots(); step++ }
    :: d_step { IS(SUM_NODES); sum_nodes(); step++ }
    :: d_step { IS(SPLIT_ROUTES); split_routes(); step++ }
    :: d_step { IS(JOIN_ROUTES) && !MEETS; join_routes(); publish_routes(); step++ }
    :: d_step { IS(JOIN_ROUTES) && MEETS; join_routes(); publish_counts(); arrive(node_wait) }
        d_step { await_arrivals(node_wait); read_counts(); publish_routes(); step++ }
    :: d_step { IS(REPLICATE); write_replicas() }
        d_step { read_replicas(); step++ }
    :: d_step { IS(COMPLETE_PLAN); complete_plan(); step++ }
    :: d_step { IS(END); end_operation() }
    od
}

#ifdef REDUCED
#define RUN(process) child = run process(number); set_priority(child, (number -> 1 + child : 1))
#else
#define RUN(process) run process(number)
#endif

init {
    byte number, child

    atomic {
#ifdef REDUCED
        set_priority(0, 255)
#endif
        c_code {
            programs = fread(table, MOST_STEPS * 4, MOST_PROGRAMS, fopen("programs", "rb")) - 1;
        }
        for (number : 0 .. RANKS - 1) {
            RUN(rank)
#if ONE_SIDED
            RUN(network)
#endif
        }
    }
}
