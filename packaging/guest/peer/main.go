// Peer is the server and the client of the package test.
//
//	peer serve NAME      answers each line on port 8080 with NAME
//	peer ask ADDRESS     prints the answer, or why there is none
//	peer poll ADDRESS    prints the different answers of 24 connections
//	peer hold ADDRESS    until SIGTERM, asks again and again on one connection; exits 1 if it fails
//	peer steady ADDRESS  the same, with a new connection too in each round
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	patience = 10 * time.Second
	// A held connection may pause while firewalld reloads, which is slow in an emulated guest.
	heldPatience = 3 * time.Minute
)

func main() {
	log.SetFlags(0)
	commands := map[string]func(string) error{
		"serve":  serve,
		"ask":    ask,
		"poll":   poll,
		"hold":   func(address string) error { return keepAsking(address, false) },
		"steady": func(address string) error { return keepAsking(address, true) },
	}
	if len(os.Args) != 3 || commands[os.Args[1]] == nil {
		log.Fatal("usage: peer serve NAME | ask ADDRESS | poll ADDRESS | hold ADDRESS | steady ADDRESS")
	}
	if err := commands[os.Args[1]](os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func serve(name string) error {
	listener, err := net.Listen("tcp", ":8080")
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				fmt.Fprintln(conn, name)
			}
		}()
	}
}

func ask(address string) error {
	answer, err := askOnce(address)
	var failure net.Error
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		answer = "refused"
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		answer = "unreachable"
	case errors.As(err, &failure) && failure.Timeout():
		answer = "timeout"
	case err != nil:
		return err
	}
	fmt.Println(answer)
	return nil
}

func poll(address string) (err error) {
	answers := make([]string, 24)
	for i := range answers {
		if answers[i], err = askOnce(address); err != nil {
			return err
		}
	}
	slices.Sort(answers)
	fmt.Println(strings.Join(slices.Compact(answers), " "))
	return nil
}

func keepAsking(address string, reconnect bool) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	held, err := net.DialTimeout("tcp", address, patience)
	if err != nil {
		return err
	}
	defer held.Close()
	fmt.Println("connected")
	rounds, connections := 0, 0
	for ; ctx.Err() == nil; rounds++ {
		began := time.Now()
		if _, err := askOn(held, heldPatience); err != nil {
			return fmt.Errorf("the held connection failed: %w", err)
		}
		if reconnect {
			if _, err := askOnce(address); err != nil {
				return fmt.Errorf("a new connection failed: %w", err)
			}
			connections++
		}
		// A slow guest needs its time for the step under test.
		time.Sleep(min(50*time.Millisecond+4*time.Since(began), time.Second))
	}
	fmt.Printf("%d requests on a held connection, and %d new connections: none lost\n", rounds, connections)
	return nil
}

func askOnce(address string) (string, error) {
	conn, err := net.DialTimeout("tcp", address, patience)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return askOn(conn, patience)
}

func askOn(conn net.Conn, limit time.Duration) (answer string, err error) {
	_ = conn.SetDeadline(time.Now().Add(limit)) // fails only where the write does
	if _, err := fmt.Fprintln(conn); err != nil {
		return "", err
	}
	_, err = fmt.Fscanln(conn, &answer)
	return answer, err
}
