//go:build !race

package delta

func raceRead([]byte)  {}
func raceWrite([]byte) {}
