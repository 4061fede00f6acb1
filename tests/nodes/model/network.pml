/* Transfers along a rail, of either kind. */

/* What a transfer carries, and its parity: the round's, or that of the count of handshakes. */
#define HANDSHAKE(parity) (parity)
#define DATA(parity) (2 + (parity))
#define TRANSFERS 4

#define IS_DATA(transfer) (transfer >= DATA(0))
#define SECOND(rule, transfer) (ONE_SIDED && WITH(rule) && transfer % 2)
#define OUT_SLOT(transfer) SECOND(second_out_slot, transfer)
#define IN_SLOT(transfer) SECOND(second_in_slot, transfer)

hidden byte source, target /* segment k of each is k areas further on */
hidden byte receivers

inline find_areas(transfer) {
    if
    :: !IS_DATA(transfer) ->
        source = HANDSHAKE_OUT(OUT_SLOT(transfer), 0); target = HANDSHAKE_IN(IN_SLOT(transfer), 0)
    :: IS_DATA(transfer) && KIND == COMBINE ->
        source = RECEIVE(transfer, 0); target = SEND(transfer, 0)
    :: else -> source = SEND(transfer, 0); target = RECEIVE(transfer, 0)
    fi
    receivers = (IS_DATA(transfer) && KIND == DISPATCH -> WHOLE_NODE : MYSELF)
}

#define FOR_TAILS(transfer, body) \
    if :: IS_DATA(transfer) && KIND == COMBINE -> FOR_NODE(body) :: else fi

/* A signal's count, less the number of such transfers that its owner has started. The protocol only
 * compares the two, and the difference stays small.
 */
short signals[RANKS * NODES * TRANSFERS]

#define SIGNAL(owner, k, transfer) signals[((owner) * NODES + (k)) * TRANSFERS + WHICH(transfer)]
#define HAS_COME(k, transfer, spare) (k >= NODES || SIGNAL(me, k, transfer) + spare >= 0)
#define HAVE_COME(transfer, spare) (HAS_COME(1, transfer, spare) && HAS_COME(2, transfer, spare))

#if ONE_SIDED

/* A put lands at any time after its start, in any order against every other put. Only then does it
 * read its source, write its target, and add to its signal. Its sender is told nothing.
 */

#define WHICH(transfer) \
    (IS_DATA(transfer) -> DATA(SECOND(second_data_signal, transfer)) \
                        : HANDSHAKE(SECOND(second_handshake_signal, transfer)))

byte puts_in_flight[RANKS * NODES * TRANSFERS] /* a stamp, plus 1 */

#define PUT(k, transfer) puts_in_flight[(me * NODES + (k)) * TRANSFERS + transfer]

inline start(transfer, c) {
    FOR_RAIL(assert(overwrite || !PUT(k, transfer)); PUT(k, transfer) = STAMP(c) + 1;
             SIGNAL(me, k, transfer)--)
}

inline finish(transfer) { skip }

hidden byte landing, stamp_of_put

inline land(peer) {
    stamp_of_put = PUT(peer, landing) - 1; PUT(peer, landing) = 0
    program = chosen[stamp_of_put / ROUNDS]
    find_areas(landing)
    read(me, source + peer, stamp_of_put, NETWORK)
    FOR_TAILS(landing, read(me, TAILS(landing, peer, p), stamp_of_put, NETWORK))
    write(RAIL_PEER(peer), target + BACK(peer), stamp_of_put, receivers)
    SIGNAL(RAIL_PEER(peer), BACK(peer), landing)++
    program = 0
}

#define MAY_LAND(peer, transfer) \
    :: peer < NODES && PUT(peer, transfer) -> to = peer; landing = transfer
#define MAY_LAND_AT(peer) MAY_LAND(peer, 0) MAY_LAND(peer, 1) MAY_LAND(peer, 2) MAY_LAND(peer, 3)

proctype network(byte me) {
    byte program, step, to
end:
    do
    :: atomic { if MAY_LAND_AT(1) MAY_LAND_AT(2) fi; d_step { land(to); to = 0 } }
    od
}

#else

/* A transfer is reading its source and writing its target for the whole time from this rank's
 * `start` to its `finish`, which can return once the whole rail has started it. That covers every
 * moment at which an engine could touch either, with or without buffering. Finishing one transfer
 * says nothing of another, so they may complete in any order. What arrives is right because every
 * sender checks what it sends. The signals only count the starts.
 */

#define WHICH(transfer) transfer

inline start(transfer, c) {
    find_areas(transfer)
    FOR_RAIL(begin_read(me, source + k, STAMP(c), NETWORK);
             FOR_TAILS(transfer, begin_read(me, TAILS(transfer, k, p), STAMP(c), NETWORK));
             write(me, target + k, STAMP(c), ARRIVING);
             SIGNAL(me, k, transfer)--; SIGNAL(RAIL_PEER(k), BACK(k), transfer)++)
}

inline finish(transfer) {
    find_areas(transfer)
    FOR_RAIL(end_read(me, source + k, NETWORK);
             FOR_TAILS(transfer, end_read(me, TAILS(transfer, k, p), NETWORK));
             memory[me].unread[target + k] = receivers)
}

#endif
