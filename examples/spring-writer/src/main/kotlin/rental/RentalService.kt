package rental

import org.springframework.stereotype.Service
import org.springframework.transaction.annotation.Transactional

@Service
class RentalService(
    private val members: Members,
    private val items: Items,
    private val rentals: Rentals,
    private val notifier: Notifier,
) {
    @Transactional
    fun apply(memberId: Long, itemId: Long, pickUpTime: String) {
        val member = members.findById(memberId).orElseThrow()
        val item = items.findById(itemId).orElseThrow()
        item.stock -= 1
        rentals.save(Rental(member, item))
        notifier.toMember(member.id, "USER_RENTAL_APPLY", item.name)
        notifier.toAdmins("ADMIN_RENTAL_APPLY", member.name, member.studentId, pickUpTime, item.name)
    }
}
