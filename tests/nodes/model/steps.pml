/* The steps of protocol.pml. */

/* The `skip` keeps the loop's exit inside a d_step that ends with it. */
#define FOR_NODE(body) for (p : 0 .. NODE_SIZE - 1) { body }; skip
#define FOR_PEERS(body) FOR_NODE(if :: p != LOCAL_RANK -> body :: else fi)

inline wait(name, condition) { name == WITHOUT || condition }

/* ---- The barrier of a node, as in hybrid_ep/_cpu/barrier.py */

typedef Mailboxes {
    short ready_flag[NODE_SIZE] /* signed: a flag that lags must still lag after renumbering */
    short done_flag[NODE_SIZE]
}
Mailboxes mailboxes[RANKS]
byte epoch[RANKS]

#define PEER(k) ((LOCAL_RANK + k) % NODE_SIZE)
#define REACHED(flag, k) (k >= NODE_SIZE || mailboxes[me].flag[PEER(k)] >= epoch[me])
#define ALL_REACHED(flag) (REACHED(flag, 1) && REACHED(flag, 2))

inline wait_done(name) { wait(name, ALL_REACHED(done_flag)) }

inline ready(name, part) {
    d_step { epoch[me]++; FOR_PEERS(write(IN_NODE(p), SIGNATURE(LOCAL_RANK), part, ONLY(p))) }
    d_step { FOR_NODE(mailboxes[IN_NODE(p)].ready_flag[LOCAL_RANK] = epoch[me]) }
    d_step { wait(name, ALL_REACHED(ready_flag)); FOR_PEERS(read(me, SIGNATURE(p), part)) }
}

inline done() {
    d_step { FOR_NODE(mailboxes[IN_NODE(p)].done_flag[LOCAL_RANK] = epoch[me]) }
}

/* ---- Transfers along a rail
 *
 * A transfer is reading its source and writing its target for the whole time from this rank's
 * `start` to its `finish`, which can return once the whole rail has started it. That covers every
 * moment at which an engine could touch either, with or without buffering. Finishing one transfer
 * says nothing of another, so they may complete in any order. What arrives is right because every
 * sender checks what it sends.
 */

int started[RANKS] /* a set of stamps */

#define STARTED(k, part) (started[(me + k * NODE_SIZE) % RANKS] >> STAMP(part) & 1)
#define START(part, accesses) d_step { accesses; started[me] = started[me] | 1 << STAMP(part) }
#define FINISH(name, part, accesses) \
    d_step { \
        wait(name, STARTED(1, part) && STARTED(2, part)); \
        if :: name != WITHOUT -> accesses :: else fi \
    }

inline start_handshake(part) {
    START(part, begin_read(me, HANDSHAKE_OUT, part); begin_receive(HANDSHAKE_IN, part))
}

inline finish_handshake(name, part) {
    FINISH(name, part, end_read(me, HANDSHAKE_OUT); end_receive(HANDSHAKE_IN, MYSELF))
}

inline start_metadata() {
    START(METADATA, begin_read(me, METADATA_OUT, METADATA); begin_receive(METADATA_IN, METADATA))
}

inline finish_metadata(name) {
    FINISH(name, METADATA, end_read(me, METADATA_OUT); end_receive(METADATA_IN, MYSELF))
}

inline start_dispatch(c) {
    START(c, begin_read(me, SEND(c), c); begin_receive(RECEIVE(c, OTHERS), c))
}

inline finish_dispatch(name, c) {
    FINISH(name, c, end_read(me, SEND(c)); end_receive(RECEIVE(c, OTHERS), WHOLE_NODE))
}

inline start_combine(c) {
    START(c, begin_read(me, RECEIVE(c, OTHERS), c);
             FOR_NODE(begin_read(me, TAILS(c, OTHERS, p), c)); begin_receive(SEND(c), c))
}

inline finish_combine(name, c) {
    FINISH(name, c, end_read(me, RECEIVE(c, OTHERS)); FOR_NODE(end_read(me, TAILS(c, OTHERS, p)));
                    end_receive(SEND(c), MYSELF))
}

/* ---- What a rank reads and writes itself */

inline write_handshake(part) { d_step { write(me, HANDSHAKE_OUT, part, MYSELF) } }

inline check_handshake(part) { d_step { read(me, HANDSHAKE_IN, part) } }

inline stage(c) {
    d_step { write(me, SEND(c), c, MYSELF); write(me, RECEIVE(c, OWN), c, WHOLE_NODE) }
}

inline pull(c) {
    d_step {
        FOR_NODE(read(IN_NODE(p), RECEIVE(c, OWN), c); read(IN_NODE(p), RECEIVE(c, OTHERS), c))
    }
}

inline push(c) {
    d_step {
        FOR_PEERS(write(IN_NODE(p), SLOT(LOCAL_RANK), c, ONLY(p)))
        FOR_NODE(write(IN_NODE(p), TAILS(c, OWN, LOCAL_RANK), c, ONLY(p)))
        FOR_NODE(write(IN_NODE(p), TAILS(c, OTHERS, LOCAL_RANK), c, ONLY(p)))
    }
}

inline sum_slots(c) {
    d_step {
        FOR_PEERS(read(me, SLOT(p), c))
        write(me, RECEIVE(c, OWN), c, MYSELF); write(me, RECEIVE(c, OTHERS), c, MYSELF)
    }
}

inline sum_nodes(c) {
    d_step {
        read(me, SEND(c), c); read(me, RECEIVE(c, OWN), c)
        FOR_NODE(read(me, TAILS(c, OWN, p), c))
    }
}

inline split() { d_step { write(me, METADATA_OUT, METADATA, MYSELF) } }

inline join() { d_step { read(me, METADATA_IN, METADATA); write(me, PLANNING, 0, WHOLE_NODE) } }

inline count_and_fill() { d_step { FOR_NODE(read(IN_NODE(p), PLANNING, 0)) } }

/* ---- The sequence of operations
 *
 * The first rank to reach an operation chooses it. When the last rank ends one, every counter is
 * lowered by what that operation added, so an endless sequence has finitely many states.
 */

mtype:kinds = { DISPATCH, COMBINE, PLAN, STOP }
mtype:kinds chosen_kind[2]
byte chosen_rounds[2]
byte ended /* how many ranks have ended operation 0 */
hidden byte base

inline begin_operation() {
    atomic {
        if
        :: !chosen_kind[operation[me]] ->
            if :: kind = DISPATCH :: kind = COMBINE :: kind = PLAN :: kind = STOP fi
            if
            :: kind == DISPATCH || kind == COMBINE -> select (rounds : 1 .. MAX_ROUNDS)
            :: else
            fi
            chosen_kind[operation[me]] = kind; chosen_rounds[operation[me]] = rounds
        :: else -> kind = chosen_kind[operation[me]]; rounds = chosen_rounds[operation[me]]
        fi
    }
}

inline renumber() {
    base = epoch[me]
    for (r : 0 .. RANKS - 1) {
        operation[r]--; epoch[r] = epoch[r] - base; started[r] = started[r] >> PARTS
        FOR_NODE(mailboxes[r].ready_flag[p] = mailboxes[r].ready_flag[p] - base)
        FOR_NODE(mailboxes[r].done_flag[p] = mailboxes[r].done_flag[p] - base)
        for (a : 0 .. AREAS - 1) {
            assert(leak || IS_FREE(r, a) || memory[r].stamp[a] >= PARTS)
            memory[r].stamp[a] = memory[r].stamp[a] % PARTS
        }
    }
    chosen_kind[0] = chosen_kind[1]; chosen_rounds[0] = chosen_rounds[1]
    chosen_kind[1] = 0; chosen_rounds[1] = 0; ended = 0
}

inline end_operation() {
    d_step {
        assert(operation[me] == 0) /* nobody is left behind while the others go on */
        for (r : IN_NODE(0) .. IN_NODE(NODE_SIZE - 1)) {
            for (a : 0 .. AREAS - 1) {
                assert(leak || !(memory[r].unread[a] & MYSELF) || !IS_OF_MY_OPERATION(r, a))
            }
        }
        operation[me]++; ended++
        if :: ended == RANKS -> renumber() :: else fi
        kind = 0; rounds = 0; c = 0
    }
}
