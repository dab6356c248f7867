package delta

// Trim returns as much of some room as the message in it claims. A damaged length gives
// at least the length itself and at most the room, and is left for Decode to refuse.
func Trim(room []byte) []byte { return room[:min(max(Length(room), LengthBytes), len(room))] }
