// Drives a cluster through the client that openapi-generator makes.
package main

import (
	"context"
	"fmt"
	"os"

	ringway "example.test/ringway/client"
)

func expect[T comparable](found T, wanted T) {
	if found != wanted {
		panic(fmt.Sprintf("%v is not %v", found, wanted))
	}
}

func must[T any](answer T, _ any, err error) T {
	if err != nil {
		panic(err)
	}
	return answer
}

func main() {
	settings := ringway.NewConfiguration()
	settings.Servers = ringway.ServerConfigurations{{URL: os.Getenv("API")}}
	client, name := ringway.NewAPIClient(settings), os.Getenv("RUN")
	authorized := context.WithValue(context.Background(), ringway.ContextAccessToken, os.Getenv("TOKEN"))
	queues := client.QueuesAPI

	expect(must(client.ClusterAPI.GetOwners(authorized).Key("alice").N(3).Execute()).Owners[0], "n3")
	expect(len(must(client.MembersAPI.ListMembers(authorized).Execute()).Members), 3)

	must(queues.PutQueue(authorized, name).QueueSettings(*ringway.NewQueueSettings("/internal/nowhere")).Execute())
	expect(must(queues.PauseQueue(authorized, name).Execute()).State, ringway.Paused)
	event := ringway.NewEvent{Key: "alice", Data: []int{1, 2}}
	receipt := must(queues.PublishEvent(authorized, name).NewEvent(event).Execute())
	must(queues.BuryEvent(authorized, name).Burial(*ringway.NewBurial(receipt.GetSeq())).Execute())
	all := *ringway.NewDeadLetterChoice()
	expect(must(queues.RetryDeadLetters(authorized, name).DeadLetterChoice(all).Execute()).Count, 1)

	step := ringway.NewSagaStep(ringway.SagaCall{Path: "/internal/warehouse/take", Key: ringway.PtrString("main")}, "reserve")
	step.SetInput(map[string]int{"apple": 1})
	plan := *ringway.NewSagaPlan([]ringway.SagaStep{*step})
	saga := must(client.SagasAPI.StartSaga(authorized, name).SagaPlan(plan).Wait("30s").Execute())
	expect(saga.State, ringway.COMPLETED)
}
