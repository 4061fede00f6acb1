/* Each rank's memory, as areas that know what they hold and who has yet to read it.
 *
 * An access is one indivisible step. That hides no overlap: two accesses that could overlap can
 * also come in either order, and if one of them writes, one of the orders fails a check.
 */

#define RANKS (NODES * NODE_SIZE)
#define me _pid
#define LOCAL_RANK (me % NODE_SIZE)
#define IN_NODE(local_rank) (me - LOCAL_RANK + (local_rank))

/* A buffer's segments for the other nodes are always accessed together, so they are one area. */
#define OWN 0
#define OTHERS 1

/* The areas of a window. Those of different operations may alias in any way. */
#define RECEIVE(c, segments) ((c) % 2 * 2 + (segments)) /* of the receive buffer of round c */
#define TAILS(c, segments, writer) (4 + 4 * (writer) + RECEIVE(c, segments))
#define SEND(c) (4 + 4 * NODE_SIZE + (c) % 2)
#define SLOT(writer) (6 + 4 * NODE_SIZE + (writer))
#define PLANNING (6 + 5 * NODE_SIZE)

/* The areas that alias nothing. */
#define HANDSHAKE_OUT (PLANNING + 1)
#define HANDSHAKE_IN (PLANNING + 2)
#define METADATA_OUT (PLANNING + 3)
#define METADATA_IN (PLANNING + 4)
#define SIGNATURE(writer) (PLANNING + 5 + (writer))
#define AREAS SIGNATURE(NODE_SIZE)

/* Sets of readers, by local rank. */
#define ONLY(local_rank) (1 << (local_rank))
#define MYSELF ONLY(LOCAL_RANK)
#define WHOLE_NODE (ONLY(NODE_SIZE) - 1)
#define ARRIVING ONLY(NODE_SIZE) /* a transfer is writing: nobody may read or write */

/* A stamp names an operation and one of its parts: a round, or one of these. */
#define OPENING 5
#define CLOSING 6
#define METADATA 7
#define PARTS 8
#define STAMP(part) (operation[me] * PARTS + (part))

typedef Memory {
    byte stamp[AREAS]
    byte unread[AREAS] /* the area is free when this set is empty */
}
Memory memory[RANKS]
byte operation[RANKS] /* counted from the oldest that some rank has not ended */

hidden byte overwrite, stale_read, leak /* never set: they name the assertion in spin's report */
hidden byte a, p, r                     /* an area, a local rank and a rank, within one step */

#define IS_FREE(owner, area) (memory[owner].unread[area] == 0)
#define IS_OF_MY_OPERATION(owner, area) (memory[owner].stamp[area] / PARTS == operation[me])

inline write(owner, area, part, readers) {
    assert(overwrite || IS_FREE(owner, area))
    if
    :: area <= PLANNING ->
        for (a : 0 .. PLANNING) {
            assert(overwrite || IS_FREE(owner, a) || IS_OF_MY_OPERATION(owner, a))
        }
    :: else
    fi
    memory[owner].stamp[area] = STAMP(part)
    memory[owner].unread[area] = readers
}

inline begin_read(owner, area, part) {
    assert(stale_read ||
           (memory[owner].unread[area] & MYSELF) && memory[owner].stamp[area] == STAMP(part))
}

inline end_read(owner, area) {
    memory[owner].unread[area] = memory[owner].unread[area] & ~MYSELF
    memory[owner].stamp[area] = (IS_FREE(owner, area) -> 0 : memory[owner].stamp[area])
}

inline read(owner, area, part) { begin_read(owner, area, part); end_read(owner, area) }

inline begin_receive(area, part) { write(me, area, part, ARRIVING) }

inline end_receive(area, readers) { memory[me].unread[area] = readers }
