// Package shipped tests the files that are installed beside the binary: the settings file and the dashboard.
package shipped
