package cli

import "github.com/spf13/cobra"

// databaseCommands are the jobs that change a user's claims and snapshots.
func (a *app) databaseCommands() []*cobra.Command { return nil }
