/* Each rank's memory, as areas that know what they hold and who has yet to read it.
 *
 * An access is one indivisible step. That hides no overlap: two accesses that could overlap can
 * also come in either order, and if one of them writes, one of the orders fails a check.
 */

/* A buffer has a segment for each node. Segment k is for the node that is k further on. */
#define OWN 0
#define RAIL_PEER(k) ((me + (k) * NODE_SIZE) % RANKS)
#define BACK(k) (NODES - (k)) /* this node's segment at that peer */
#define FOR_SEGMENTS(body) for (k : 0 .. NODES - 1) { body }; skip
#define FOR_RAIL(body) for (k : 1 .. NODES - 1) { body }; skip

/* The areas of a window. Those of different operations may alias in any way, so a plan's routing
 * metadata can use the names of round 0.
 */
#define SEGMENT(buffer, c, k) ((2 * (buffer) + (c) % 2) * NODES + (k))
#define SEND(c, k) SEGMENT(0, c, k)
#define RECEIVE(c, k) SEGMENT(1, c, k)
#define TAILS(c, k, writer) SEGMENT(2 + (writer), c, k) /* the probs behind its rows */
#define SLOT(writer) ((4 + 2 * NODE_SIZE) * NODES + (writer))
#define PLANNING SLOT(NODE_SIZE)

/* The areas that alias nothing. */
#define HANDSHAKE_OUT(slot, k) (PLANNING + 1 + SEGMENT(0, slot, k))
#define HANDSHAKE_IN(slot, k) (PLANNING + 1 + SEGMENT(1, slot, k))
#define AREAS (PLANNING + 1 + 4 * NODES)

/* Readers, beside the node's ranks. */
#define NETWORK ONLY(NODE_SIZE)
#define ARRIVING ONLY(NODE_SIZE + 1) /* a transfer is writing, so nobody may touch it */

/* A stamp names an operation and a round of it. */
#define ROUNDS 8
#define STAMP(c) (operation[me] * ROUNDS + (c))

typedef Memory {
    byte stamps[AREAS]
    byte unread[AREAS] /* a set of readers; the area is free when it is empty */
}
Memory memory[RANKS]
byte operation[RANKS] /* counted from the oldest that some rank has not ended */

hidden byte k, at /* scratch, within one step */

#define IS_FREE(owner, area) (memory[owner].unread[area] == 0)
#define OPERATION_IN(owner, area) (memory[owner].stamps[area] / ROUNDS)

inline write(owner, area, stamp, readers) {
    r = owner; at = area
    assert(overwrite || IS_FREE(r, at))
    for (a : 0 .. PLANNING) {
        assert(overwrite || at > PLANNING || IS_FREE(r, a) || OPERATION_IN(r, a) == stamp / ROUNDS)
    }
    memory[r].stamps[at] = stamp
    memory[r].unread[at] = readers
}

inline begin_read(owner, area, stamp, reader) {
    r = owner; at = area
    assert(stale_read || (memory[r].unread[at] & (reader)) && memory[r].stamps[at] == stamp)
}

inline end_read(owner, area, reader) {
    r = owner; at = area
    memory[r].unread[at] = memory[r].unread[at] & ~reader
    memory[r].stamps[at] = (IS_FREE(r, at) -> 0 : memory[r].stamps[at])
}

inline read(owner, area, stamp, reader) {
    begin_read(owner, area, stamp, reader); end_read(owner, area, reader)
}
