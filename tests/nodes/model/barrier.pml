/* The barrier and the signals of csrc/device/barrier.cuh, and what else the two models share.
 *
 * A model defines RANKS, NODE_SIZE, CHUNKS and `me`. Each of its waits, and each rule that it could
 * break, has a name. WITHOUT is the name of one to take out. To see what then goes wrong in
 * mover.pml, in a copy of this directory:
 *
 *   spin -DWITHOUT=combine_meet -a mover.pml
 *   gcc -DSAFETY -DNOREDUCE -o pan pan.c && ./pan -m1000000
 *   spin -DWITHOUT=combine_meet -t -p mover.pml
 */

#ifndef WITHOUT
#define WITHOUT 0
#endif
#define WITH(name) (name != WITHOUT)

#define wait(name, condition) (!WITH(name) || condition)

hidden byte overwrite, stale_read, leak /* never set: they name the assertion in spin's report */
hidden byte a, p, r, base, other        /* scratch, within one step */

#define LOCAL_RANK (me % NODE_SIZE)
#define IN_NODE(local_rank) (me - LOCAL_RANK + (local_rank))

/* Sets of ranks of a node. */
#define ONLY(local_rank) (1 << (local_rank))
#define MYSELF ONLY(LOCAL_RANK)
#define WHOLE_NODE (ONLY(NODE_SIZE) - 1)

/* The `skip` keeps the loop's exit inside a d_step that ends with it. */
#define FOR_NODE(body) for (p : 0 .. NODE_SIZE - 1) { body }; skip
#define FOR_PEERS(body) FOR_NODE(if :: p != LOCAL_RANK -> body :: else fi)

typedef Mailbox {
    byte arrivals[2] /* epochs; cleared when read, so that overwriting an unread one shows */
    byte signals[CHUNKS]
}
Mailbox mailboxes[RANKS * NODE_SIZE]
byte epoch[RANKS]

#define INBOX(local_rank) mailboxes[me * NODE_SIZE + (local_rank)]
#define OUTBOX(local_rank) mailboxes[IN_NODE(local_rank) * NODE_SIZE + LOCAL_RANK]
#define HAS_TOLD(k, flag) (k >= NODE_SIZE || INBOX((LOCAL_RANK + k) % NODE_SIZE).flag)
#define PEERS_HAVE(flag) (HAS_TOLD(1, flag) && HAS_TOLD(2, flag))

#define PARITY(number) (WITH(second_arrival_slot) -> number % 2 : 0)
#define ARRIVAL arrivals[PARITY(epoch[me])]

/* A barrier that is taken out keeps the parity and sends nothing, so only the data can suffer. */
inline arrive(name) {
    if
    :: WITH(name) ->
        epoch[me]++
        FOR_PEERS(assert(overwrite || !OUTBOX(p).ARRIVAL); OUTBOX(p).ARRIVAL = epoch[me])
    :: else -> epoch[me] = epoch[me] + 2
    fi
}

inline await_arrivals(name) {
    wait(name, PEERS_HAVE(ARRIVAL == epoch[me]))
    FOR_PEERS(if :: WITH(name) -> INBOX(p).ARRIVAL = 0 :: else fi)
}

inline meet(name) { d_step { arrive(name) }; d_step { await_arrivals(name) } }

inline signal_chunk(chunk) { FOR_PEERS(OUTBOX(p).signals[chunk] = epoch[me]) }

#define HAVE_SIGNALLED(chunk) PEERS_HAVE(signals[chunk] >= epoch[me])

inline await_chunk(name, chunk) { wait(name, HAVE_SIGNALLED(chunk)) }

/* Once every rank has ended an operation, its last epoch becomes 0, and so do all earlier ones.
 * Nobody will wait for those again, and an endless sequence then has finitely many states.
 */
#define LOWER(number) number = (number > base -> number - base : 0)

inline renumber_epochs() {
    base = epoch[me]
    for (r : 0 .. RANKS - 1) { LOWER(epoch[r]) }
    for (r : 0 .. RANKS * NODE_SIZE - 1) {
        for (a : 0 .. CHUNKS - 1) { LOWER(mailboxes[r].signals[a]) }
        LOWER(mailboxes[r].arrivals[0]); LOWER(mailboxes[r].arrivals[1])
        other = mailboxes[r].arrivals[PARITY(base)] /* an odd base swaps the slots */
        mailboxes[r].arrivals[PARITY(base)] = mailboxes[r].arrivals[0]
        mailboxes[r].arrivals[0] = other
    }
}
