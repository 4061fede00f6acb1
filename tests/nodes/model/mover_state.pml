/* The state of mover.pml, and the checks on it. */

/* ---- The operations. A rank is in one of two: the oldest that some rank has not ended is 0. */

#define PIECES (CHUNKS * JOBS) /* a job moves one */

mtype:kinds = { PLAN, DISPATCH, COMBINE, STOP }
typedef Operation {
    mtype:kinds kind
    byte chunks
    byte pieces[RANKS] /* that each rank has for its peers */
}
Operation operations[2]
bit operation[RANKS]
#define THIS operations[operation[me]]

/* ---- Memory. An area is known by its writer, whichever window it lies in, and all its peers read
 * it. A dispatch with scales stages in the slots and sends no `pulled`, so here it is a combine.
 */

#define COUNTS 0 /* these two are also the chunks that a plan signals */
#define RECORDS 1
#define STAGED(piece) (2 + (piece))
#define SLOTS(piece) (2 + PIECES + (piece))
#define AREAS SLOTS(PIECES)

byte unread[2 * RANKS * AREAS] /* the ranks that have yet to read what an operation put there */
#define UNREAD(number, writer, area) unread[((number) * RANKS + (writer)) * AREAS + (area)]
#define PEERS (WHOLE_NODE - MYSELF)

inline write(area) {
    for (a : 0 .. RANKS * AREAS - 1) { assert(overwrite || operation[me] == 0 || !unread[a]) }
    assert(overwrite || !UNREAD(operation[me], me, area))
    UNREAD(operation[me], me, area) = PEERS
}

inline read(writer, area, for_the_last_time) {
    assert(stale_read || UNREAD(operation[me], writer, area) & MYSELF)
    a = UNREAD(operation[me], writer, area)
    UNREAD(operation[me], writer, area) = (for_the_last_time -> a & ~MYSELF : a)
}

/* ---- A mover's memory, and its launch */

#define GRID (me == 0 -> BLOCKS : PEER_BLOCKS)
#define MY_LAG (me == 0 -> LAG : PEER_LAG)
#define END_PHASE (CHUNKS + MY_LAG)
#define ALL_WORKERS (ONLY(WORKERS) - 1)

typedef Job { byte phase; byte piece; bit is_write }
typedef Block {
    bit is_resident
    byte passed[CHUNKS]  /* workers */
    byte written[CHUNKS] /* jobs */
    byte released        /* chunks */
    byte finished        /* a set of workers */
}
typedef Mover {
    Job order[2 * PIECES]
    byte jobs
    byte writes_in[CHUNKS]
    byte room, started, exited /* blocks */
    Block blocks[BLOCKS]
}
typedef Tally { byte tickets[WORKERS]; bit has_first_herald; byte written[CHUNKS]; byte finished }
Mover movers[RANKS]
Tally tallies[RANKS]
byte pulled[RANKS * RANKS] /* epochs; `Control::pulled` is the one that a rank tells itself */

#define MOVER movers[me]
#define BLOCK movers[me].blocks[block]
#define TALLY tallies[me]
#define PULLED(owner, by) pulled[(owner) * RANKS + (by)]
#define CLEAR(array, length) for (a : 0 .. length - 1) { array[a] = 0 }

hidden short at, behind, k, reads, own /* scratch, within one step */

inline add_job(chunk, writes, count) {
    if
    :: 0 <= chunk && chunk * JOBS + k < count ->
        MOVER.order[MOVER.jobs].phase = at
        MOVER.order[MOVER.jobs].piece = chunk * JOBS + k
        MOVER.order[MOVER.jobs].is_write = writes
        MOVER.jobs++
        if :: writes -> MOVER.writes_in[chunk]++ :: else fi
    :: else
    fi
}

/* A phase has the writes of its chunk, woven among the reads of an earlier one. */
inline build_order() {
    reads = 0
    FOR_PEERS(reads = (THIS.pieces[p] > reads -> THIS.pieces[p] : reads))
    own = (in_place -> 0 : THIS.pieces[me])
    for (at : 0 .. END_PHASE - 1) {
        behind = at - MY_LAG
        for (k : 0 .. JOBS - 1) { add_job(at, true, own); add_job(behind, false, reads) }
    }
}

/* Any block may start late. With room for one, the next starts only when that one has exited. */
inline run_mover() {
    atomic {
        d_step { build_order(); in_place = false }
        if :: MOVER.room = 1 :: MOVER.room = GRID fi
    }
    d_step {
        MOVER.exited == GRID
        for (a : 0 .. 2 * PIECES - 1) {
            MOVER.order[a].phase = 0; MOVER.order[a].piece = 0; MOVER.order[a].is_write = false
        }
        CLEAR(MOVER.writes_in, CHUNKS)
        MOVER.jobs = 0; MOVER.room = 0; MOVER.started = 0; MOVER.exited = 0
    }
}

/* ---- The sequence of operations */

/* The first rank to reach an operation chooses it. */
inline begin_operation() {
    atomic {
        if
        :: !THIS.kind ->
            if
            :: THIS.kind = PLAN :: THIS.kind = DISPATCH :: THIS.kind = COMBINE :: THIS.kind = STOP
            fi
            if
            :: THIS.kind == DISPATCH || THIS.kind == COMBINE ->
                select (n : 1 .. CHUNKS); THIS.chunks = n
                for (n : 0 .. RANKS - 1) {
                    if :: THIS.pieces[n] = THIS.chunks * JOBS :: THIS.pieces[n] = 1 :: skip fi
                }
                n = 0
            :: else
            fi
        :: else
        fi
    }
}

byte ended /* how many ranks have ended operation 0 */

inline renumber() {
    renumber_epochs()
    for (r : 0 .. RANKS - 1) {
        FOR_NODE(assert(leak || PULLED(r, p) >= PULLED(r, r)))
        FOR_NODE(LOWER(PULLED(r, p)))
        operations[0].pieces[r] = operations[1].pieces[r]; operations[1].pieces[r] = 0
        operation[r] = 0
    }
    for (a : 0 .. RANKS * AREAS - 1) {
        assert(leak || !unread[a])
        unread[a] = unread[RANKS * AREAS + a]; unread[RANKS * AREAS + a] = 0
    }
    operations[0].kind = operations[1].kind; operations[1].kind = 0
    operations[0].chunks = operations[1].chunks; operations[1].chunks = 0
    ended = 0
}

inline end_operation() {
    d_step {
        assert(operation[me] == 0) /* nobody is left behind while the others go on */
        operation[me] = 1; ended++
        if :: ended == RANKS -> renumber() :: else fi
    }
}
