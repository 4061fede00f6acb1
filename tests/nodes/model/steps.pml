/* What each action of hybrid_ep/_core/steps.py reads and writes. */

hidden byte unconfirmed /* never set: it names the assertion in spin's report */

/* ---- Handshakes */

#define LATEST HANDSHAKE(parity) /* the last that this rank has written */

byte acknowledged[RANKS] /* operations whose acknowledgement a rank has checked */

/* The last one that was checked stays in use until now, since each START reads it. */
inline release_handshake() { FOR_RAIL(end_read(me, HANDSHAKE_IN(IN_SLOT(LATEST), k), MYSELF)) }

inline write_handshake() {
    if
    :: WITH(whole_handshake) ->
        if :: has_checked -> release_handshake() :: else fi
        parity = ONE_SIDED && !parity; has_checked = false; frees = ROUND
        FOR_RAIL(write(me, HANDSHAKE_OUT(OUT_SLOT(LATEST), k), STAMP(ROUND), NETWORK))
        /* An acknowledgement speaks only for the transfers that had finished. */
        assert(unconfirmed || ONE_SIDED || unfinished == 0)
    :: else
    fi
}

inline send_handshake() { if :: WITH(whole_handshake) -> start(LATEST, ROUND) :: else fi }

#define HANDSHAKES_HAVE_COME (!WITH(whole_handshake) || !WITH(rail_wait) || HAVE_COME(LATEST, 0))

inline read_handshakes() {
    FOR_RAIL(begin_read(me, HANDSHAKE_IN(IN_SLOT(LATEST), k), STAMP(frees), MYSELF))
}

inline check_handshake() {
    if
    :: WITH(whole_handshake) ->
        if :: WITH(rail_wait) -> finish(LATEST) :: else fi
        read_handshakes(); has_checked = true
        if :: IS(CLOSE) -> acknowledged[me]++ :: else fi
    :: else
    fi
}

/* ---- A round's transfer */

#define THIS_ROUND DATA(ROUND % 2)

/* A put learns its target from a handshake. A send must not start before the operations are known
 * to agree, since it would never finish.
 */
inline start_round() {
    if
    :: ONE_SIDED && WITH(whole_handshake) ->
        read_handshakes(); assert(stale_read || has_checked && frees <= ROUND && ROUND <= frees + 1)
    :: else -> assert(unconfirmed || ONE_SIDED || has_checked)
    fi
    start(THIS_ROUND, ROUND); unfinished++
}

/* A lone signal must leave out the later round that has started, or no two would overlap. */
#define LATER_ROUNDS (WITH(second_data_signal) -> 0 : unfinished - 1)
#define ROUND_HAS_COME (!WITH(rail_wait) || HAVE_COME(THIS_ROUND, LATER_ROUNDS))

inline finish_round() {
    if :: WITH(rail_wait) -> finish(THIS_ROUND) :: else fi
    unfinished--
}

/* ---- Movers and planning */

#define NOW STAMP(ROUND)

inline stage() {
    write(me, RECEIVE(ROUND, OWN), NOW, WHOLE_NODE)
    FOR_RAIL(write(me, SEND(ROUND, k), NOW, NETWORK))
}

inline pull() {
    FOR_NODE(FOR_SEGMENTS(read(IN_NODE(p), RECEIVE(ROUND, k), NOW, MYSELF)))
    forwarders = WHOLE_NODE
}

#define SUMS_READER(owner) ((k == OWN) * ONLY(owner) | (k != OWN) * NETWORK)

/* The mover of a round has one chunk. */
inline push() {
    FOR_PEERS(write(IN_NODE(p), SLOT(LOCAL_RANK), NOW, ONLY(p)))
    FOR_NODE(FOR_SEGMENTS(write(IN_NODE(p), TAILS(ROUND, k, LOCAL_RANK), NOW, SUMS_READER(p))))
    signal_chunk(0)
}

inline sum_slots() {
    await_chunk(chunk_wait, 0)
    FOR_PEERS(read(me, SLOT(p), NOW, MYSELF))
    FOR_SEGMENTS(write(me, RECEIVE(ROUND, k), NOW, SUMS_READER(LOCAL_RANK)))
}

inline sum_nodes() {
    read(me, RECEIVE(ROUND, OWN), NOW, MYSELF)
    FOR_NODE(read(me, TAILS(ROUND, OWN, p), NOW, MYSELF))
    FOR_RAIL(read(me, SEND(ROUND, k), NOW, MYSELF))
    forwarders = MYSELF
}

inline split_routes() {
    write(me, SEND(0, OWN), STAMP(0), MYSELF)
    FOR_RAIL(write(me, SEND(0, k), STAMP(0), MYSELF | NETWORK))
}

inline join_routes() {
    FOR_SEGMENTS(read(me, SEND(0, k), STAMP(0), MYSELF))
    FOR_RAIL(read(me, RECEIVE(0, k), STAMP(0), MYSELF))
}

/* Before balancing. The counts take the name of the one slot that no peer writes. */
inline publish_counts() { write(me, SLOT(LOCAL_RANK), STAMP(0), WHOLE_NODE) }
inline read_counts() { FOR_NODE(read(IN_NODE(p), SLOT(p), STAMP(0), MYSELF)) }

inline publish_routes() { write(me, PLANNING, STAMP(0), WHOLE_NODE) }

/* A replica passes through its borrower's window, in an area for each owner. */
inline write_replicas() {
    if
    :: KIND == FETCH -> FOR_PEERS(write(IN_NODE(p), SLOT(LOCAL_RANK), NOW, ONLY(p)))
    :: else -> FOR_PEERS(write(me, SLOT(p), NOW, ONLY(p)))
    fi
    signal_chunk(0)
}

inline read_replicas() {
    await_chunk(chunk_wait, 0)
    if
    :: KIND == FETCH -> FOR_PEERS(read(me, SLOT(p), NOW, MYSELF))
    :: else -> FOR_PEERS(read(IN_NODE(p), SLOT(LOCAL_RANK), NOW, MYSELF))
    fi
}

inline complete_plan() {
    FOR_NODE(read(IN_NODE(p), PLANNING, STAMP(0), MYSELF))
    forwarders = WHOLE_NODE
}

/* ---- The sequence of operations
 *
 * The first rank to reach an operation chooses it. When the last rank ends one, every counter is
 * lowered by what that operation added, so an endless sequence has finitely many states.
 */

byte ended /* how many ranks have ended operation 0 */

inline begin_operation() {
    if
    :: !chosen[operation[me]] -> select (program : 1 .. programs); chosen[operation[me]] = program
    :: else -> program = chosen[operation[me]]
    fi
    step = 1
}

inline renumber() {
    renumber_epochs()
    for (r : 0 .. RANKS - 1) {
        operation[r]--; acknowledged[r] = (acknowledged[r] -> acknowledged[r] - 1 : 0)
        for (a : 0 .. AREAS - 1) {
            assert(leak || IS_FREE(r, a) || OPERATION_IN(r, a) > 0)
            memory[r].stamps[a] = memory[r].stamps[a] % ROUNDS
        }
    }
#if ONE_SIDED
    base = ROUNDS
    for (a : 0 .. RANKS * NODES * TRANSFERS - 1) { LOWER(puts_in_flight[a]) }
#endif
    chosen[0] = chosen[1]; chosen[1] = 0; ended = 0
}

/* The result is accepted here. A two-sided transfer can look finished when it is broken, and only
 * its acknowledgement tells the rank that received it.
 */
inline end_operation() {
    FOR_NODE(assert(unconfirmed || ONE_SIDED || !(forwarders & ONLY(p)) ||
                    acknowledged[IN_NODE(p)] > operation[me]))
    if :: has_checked -> release_handshake() :: else fi
    for (r : IN_NODE(0) .. IN_NODE(NODE_SIZE - 1)) {
        for (a : 0 .. AREAS - 1) {
            assert(leak || !(memory[r].unread[a] & MYSELF) || OPERATION_IN(r, a) != operation[me])
        }
    }
    assert(leak || operation[me] == 0) /* nobody is left behind while the others go on */
    operation[me]++; ended++
    if :: ended == RANKS -> renumber() :: else fi
    program = 0; step = 0; forwarders = 0; frees = 0; has_checked = false
}
