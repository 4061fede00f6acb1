/* The protocol in one node, for spin: csrc/device/schedule.cuh and herald.cuh, csrc/kernels/plan.cu
 * and the zero-copy input. tests/nodes/test_model.py runs it.
 *
 * Covered: RANKS ranks, which all make the same sequence of plans, dispatches and combines, of any
 * length. Before each, any rank may fill its zero-copy input. A dispatch or combine has from 1 to
 * CHUNKS chunks, and each rank has data for all of them, for one job only, or for none. A mover has
 * room for one of its blocks at a time, or for all. However the warps interleave, there is no
 *
 *   overwrite    a write to data or an arrival that is unread, or any write of an operation while
 *                data of an earlier one is unread, since the layouts of two plans may alias;
 *   stale_read   a read that finds anything but what was written for it, in its own operation;
 *   leak         data that is unread, or a flag that is not sent, once every rank has ended;
 *   deadlock     a rank that never ends an operation, whether or not another follows.
 *
 * Not covered: failures, timeouts, mismatched operations, fences (memory is sequentially consistent
 * here), the probs, jobs that span two chunks, and the blocks of a plan's kernels.
 *
 * A step may join a wait, an access, one atomic operation and a signal, in that order. Splitting it
 * would add states but no outcomes. mover_state.pml has the checks and the order of the jobs, and
 * barrier.pml says how to take out a wait or a rule.
 */

#ifndef RANKS
#define RANKS 2 /* 2 or 3 */
#endif
#ifndef BLOCKS
#define BLOCKS 2 /* of rank 0's mover */
#endif
#ifndef PEER_BLOCKS
#define PEER_BLOCKS 1 /* of the other ranks' movers; at most BLOCKS */
#endif
#ifndef WORKERS
#define WORKERS 1 /* of a block */
#endif
#ifndef CHUNKS
#define CHUNKS 2 /* at least 2 */
#endif
#ifndef JOBS
#define JOBS 2 /* the writes of a full chunk, and its reads */
#endif
#ifndef LAG
#define LAG 1 /* of rank 0's reads, in chunks */
#endif
#ifndef PEER_LAG
#define PEER_LAG LAG
#endif

#define NODE_SIZE RANKS

mtype:names = {
    plan_meet, plan_counts, plan_records, small_plan_records, dispatch_meet, combine_meet,
    pulled_flags, workers_passed, peers_chunk, herald_released, workers_finished,
    by_ticket, last_writer, extra_count, last_block, second_arrival_slot
}

#include "barrier.pml"
#include "mover_state.pml"

/* ---- The warps of a mover */

inline draw_ticket(by_stride) {
    if
    :: WITH(by_ticket) -> ticket = TALLY.tickets[queue]; TALLY.tickets[queue]++
    :: else -> ticket = by_stride
    fi
}

mtype:steps = { IDLE, DRAWING, WRITING, READING }

#define JOB MOVER.order[job]
#define ROWS (THIS.kind == DISPATCH -> STAGED(JOB.piece) : SLOTS(JOB.piece))

/* `Worker::draw`, and `Worker::begin` as far as its wait. The ticket is drawn one job ahead. */
inline next_job() {
    job = (ticket / GRID * WORKERS + queue) * GRID + ticket % GRID
    draw_ticket(ticket + GRID)
    do
    :: phase < (job < MOVER.jobs -> JOB.phase : END_PHASE) ->
        if :: phase < THIS.chunks -> BLOCK.passed[phase]++ :: else fi
        phase++
    :: else -> break
    od
    if
    :: phase == END_PHASE ->
        BLOCK.finished = BLOCK.finished | ONLY(queue); ticket = 0; job = 0; phase = 0; step = IDLE
    :: else -> step = (JOB.is_write -> WRITING : READING)
    fi
}

active [RANKS * BLOCKS * WORKERS] proctype worker() {
    byte me = _pid / WORKERS / BLOCKS, block = _pid / WORKERS % BLOCKS, queue = _pid % WORKERS
    byte ticket, job, phase
    mtype:steps step = IDLE
end:
    do
    :: d_step {
            step == IDLE && BLOCK.is_resident && !(BLOCK.finished & ONLY(queue))
            draw_ticket(block); step = DRAWING
        }
    :: d_step { step == DRAWING; next_job() }
    :: d_step { step == WRITING; at = ROWS; write(at); BLOCK.written[phase]++; next_job() }
    :: d_step {
            step == READING && (!WITH(herald_released) || BLOCK.released > phase - MY_LAG)
            at = ROWS
            FOR_PEERS(if :: JOB.piece < THIS.pieces[p] -> read(p, at, true) :: else fi)
            next_job()
        }
    od
}

/* One herald adds one to every count, so that a chunk with no writes is signalled too. */
#define EXTRA WITH(extra_count)

inline report(chunk) {
    own = BLOCK.written[chunk] + (EXTRA && is_first)
    BLOCK.written[chunk] = 0; BLOCK.passed[chunk] = 0
    TALLY.written[chunk] = TALLY.written[chunk] + own
    if
    :: own && (!WITH(last_writer) || TALLY.written[chunk] == MOVER.writes_in[chunk] + EXTRA) ->
        signal_chunk(chunk)
    :: else
    fi
}

#define PEERS_HAVE_SIGNALLED (!WITH(peers_chunk) || HAVE_SIGNALLED(BLOCK.released))

/* The last block to finish zeroes the tally, and frees the peers' zero-copy inputs. */
inline end_mover() {
    TALLY.finished++
    if
    :: THIS.kind == DISPATCH && (!WITH(last_block) || TALLY.finished == GRID) ->
        FOR_NODE(PULLED(p, me) = epoch[me])
    :: else
    fi
    if
    :: TALLY.finished == GRID ->
        CLEAR(TALLY.tickets, WORKERS); CLEAR(TALLY.written, CHUNKS)
        TALLY.has_first_herald = false; TALLY.finished = 0
    :: else
    fi
}

/* The kernel prefers a report to a wait for the peers; here the herald may choose either. It also
 * stands for the SM, which starts its block and takes it away.
 */
active [RANKS * BLOCKS] proctype herald() {
    byte me = _pid / BLOCKS - RANKS * WORKERS, block = _pid % BLOCKS
    byte reported /* chunks */
    bit is_first
end:
    do
    :: d_step {
            block == MOVER.started && block < GRID && MOVER.started - MOVER.exited < MOVER.room
            MOVER.started++; BLOCK.is_resident = true
            is_first = !TALLY.has_first_herald; TALLY.has_first_herald = true
        }
        do
        :: d_step {
                reported < THIS.chunks &&
                    (!WITH(workers_passed) || BLOCK.passed[reported] == WORKERS)
                report(reported); reported++
            }
        :: atomic { /* it reports nothing until this wait has ended */
                BLOCK.released < reported && reported < THIS.chunks
                PEERS_HAVE_SIGNALLED -> BLOCK.released++
            }
        :: d_step {
                BLOCK.released < reported && reported == THIS.chunks && PEERS_HAVE_SIGNALLED
                BLOCK.released++
            }
        :: atomic {
                BLOCK.released == THIS.chunks &&
                    (!WITH(workers_finished) || BLOCK.finished == ALL_WORKERS)
                d_step { end_mover() }
                d_step {
                    BLOCK.finished == ALL_WORKERS
                    CLEAR(BLOCK.passed, CHUNKS); CLEAR(BLOCK.written, CHUNKS)
                    BLOCK.is_resident = false; BLOCK.released = 0; BLOCK.finished = 0
                    MOVER.exited++; reported = 0; is_first = false
                }
                goto end
            }
        od
    od
}

/* ---- A rank's stream */

inline exchange(name, chunk) {
    d_step { signal_chunk(chunk) }
    d_step { await_chunk(name, chunk) }
}

/* An exact plan whose tables prove too small fills them a second time. */
inline fill_tables() { d_step { FOR_PEERS(read(p, RECORDS, !refills)) } }

/* The counting before the barrier is left out: no peer touches its memory. */
inline plan() {
    meet(plan_meet)
    atomic { if :: refills = true :: skip fi; d_step { write(COUNTS) } }
    if
    :: d_step { write(RECORDS); signal_chunk(COUNTS) } /* a small batch */
        exchange(small_plan_records, RECORDS)
        d_step { FOR_PEERS(read(p, COUNTS, true)) }
    :: exchange(plan_counts, COUNTS)
        d_step { FOR_PEERS(read(p, COUNTS, true)) }
        d_step { write(RECORDS) }
        exchange(plan_records, RECORDS)
    fi
    fill_tables()
    if
    :: refills -> refills = false; exchange(plan_records, RECORDS); fill_tables()
    :: else
    fi
}

#define HAS_PULLED(by) (by >= RANKS || PULLED(me, by) >= PULLED(me, me))

/* `input_tensor`, and the caller's writes. If a dispatch comes next, it has no rows to stage. */
inline fill_input() {
    d_step {
        wait(pulled_flags, HAS_PULLED(0) && HAS_PULLED(1) && HAS_PULLED(2))
        in_place = THIS.kind == DISPATCH
        for (k : 0 .. PIECES - 1) {
            assert(overwrite || !UNREAD(0, me, STAGED(k)))
            UNREAD(operation[me], me, STAGED(k)) = (in_place && k < THIS.pieces[me] -> PEERS : 0)
        }
        skip
    }
}

active [RANKS] proctype rank() {
    byte me = _pid % RANKS, n
    bit in_place, refills
    do
    :: begin_operation()
        if :: fill_input() :: skip fi
        if
        :: THIS.kind == PLAN -> plan()
        :: THIS.kind == DISPATCH -> meet(dispatch_meet); run_mover()
        :: THIS.kind == COMBINE -> meet(combine_meet); run_mover()
        :: THIS.kind == STOP -> break
        fi
        end_operation()
    od
}
