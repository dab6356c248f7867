// Command path prints where the stand-in driver is, for the Python package's tests.
package main

import (
	"fmt"
	"log"

	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func main() {
	path, err := drivertest.Library()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(path)
}
