// Package below breaks links, bridges and neighbours, and asks doctor, explain and trace for the cause.
package below
